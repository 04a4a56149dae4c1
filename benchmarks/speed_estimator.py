"""The functions, the Metrics and the loss, beside the authors' package and the bare matrix product."""

from functools import partial

import torch
from soft_entropy.accumulator import SoftEntropyAccumulator
from soft_entropy.pytorch import soft_entropy as peer_entropy
from timing import duration, in_turn, megabytes, peak_bytes, table

from lightning_softentropy import InformationStructure, SoftEntropy, SoftEntropyLoss
from lightning_softentropy import functional as F

F32, BF16 = torch.float32, torch.bfloat16
COLUMNS = ("Work", "Positions x width", "Ours", "Peer", "Speed-up", "Over the floor", "Our memory", "Peer's")
# Positions, width, dtype, subspace width.
ENTROPY = [
    (256, 128, F32, None),
    (16384, 128, F32, None),
    (16384, 768, F32, None),
    (16384, 768, BF16, None),
    (16384, 768, F32, 32),
    (12000, 1024, F32, None),
    (16384, 4096, F32, None),
    (2**20, 128, F32, None),
]
STRUCTURE = [
    (256, 128, F32, None),
    (8192, 128, F32, None),
    (8192, 768, F32, None),
    (8192, 768, BF16, None),
    (8192, 768, F32, 32),
    (8192, 4096, F32, None),
    (16384, 768, F32, None),
    (65536, 768, F32, None),
    (2**20, 128, F32, None),
]


def compare(row, work, case, device, ours, peer, floor, peer_memory=True):
    positions, width, dtype, subspace = case
    rivals = {"ours": ours, "floor": floor} | ({"peer": peer} if peer and not subspace else {})
    times = in_turn(rivals, device, seconds=1.0 if peer_memory else 2.0)
    shape = f"{positions:,} x {width:,}" + ", bf16" * (dtype == BF16) + ", subspaces" * bool(subspace)
    against = [duration(times["peer"]), f"{times['peer'] / times['ours']:.1f}x"] if "peer" in times else ["", ""]
    memory = megabytes(peak_bytes(peer, device)) if "peer" in times and peer_memory else ""
    over = f"{times['ours'] / times['floor']:.2f}x"
    row(work, shape, duration(times["ours"]), *against, over, megabytes(peak_bytes(ours, device)), memory)


def inputs(case, device):
    """Return vectors, and the matrix product that no implementation can avoid, in float32."""
    positions, width, dtype, subspace = case
    z, points = torch.randn(positions, width, device=device), F.sample_points(width, subspace_dim=subspace).to(device)
    product = partial(torch.bmm, z.unflatten(1, points.shape[:2]).transpose(0, 1), points)
    return z.to(dtype), product if subspace else partial(torch.mm, z, points[0])


def streamed(metric, *batch):
    metric.reset()
    metric.update(*batch)
    return metric.compute()


def backward(function, z):
    return torch.autograd.grad(function(z), z)


def entropy(args):
    row = table(*COLUMNS)

    # The peer gets float32, which it needs to be accurate, and its cheaper calibration.
    def peer(z):
        return peer_entropy(z.float(), 50, calibration="leading_order")

    for case in ENTROPY:
        z, floor = inputs(case, args.device)
        ours = partial(F.soft_entropy, subspace_dim=case[3])
        compare(row, "`soft_entropy`", case, args.device, partial(ours, z), partial(peer, z), floor)
    for case in ENTROPY:
        z, floor = inputs(case, args.device)
        ours, z = partial(F.soft_entropy, subspace_dim=case[3]), z.detach().requires_grad_()
        rivals = partial(backward, ours, z), partial(backward, peer, z), lambda floor=floor: (floor(), floor())
        compare(row, "with backward", case, args.device, *rivals)
    case = ENTROPY[2]
    z, floor = inputs(case, args.device)
    metric = SoftEntropy(case[1]).to(args.device)
    compare(row, "`SoftEntropy`", case, args.device, partial(streamed, metric, z), partial(peer, z), floor)
    z = z.detach().requires_grad_()
    rivals = partial(backward, SoftEntropyLoss(), z), partial(backward, peer, z), lambda: (floor(), floor())
    compare(row, "`SoftEntropyLoss`, with backward", case, args.device, *rivals)


def accumulate(accumulator, z, labels):
    accumulator.reset()
    accumulator.update(z, labels)
    return accumulator.results()


def structure(args):
    row = table(*COLUMNS)
    for case in STRUCTURE:
        positions, width, _, subspace = case
        z, floor = inputs(case, args.device)
        ids = args.ids.repeat(positions // len(args.ids) + 2)[: positions + 2].to(args.device)
        labels = {name: rows[2:] for name, rows in F.ngram_labels(ids).items()}
        codes = {name: (rows * 60000 ** torch.arange(rows.shape[1]).to(rows)).sum(1) for name, rows in labels.items()}
        metric = InformationStructure(width, subspace_dim=subspace).to(args.device)
        accumulator = SoftEntropyAccumulator(width, 50, backend="torch")
        peer = partial(accumulate, accumulator, z, codes) if positions < 10**5 else None  # its time is quadratic
        compare(
            row, "`InformationStructure`", case, args.device, partial(streamed, metric, z, labels), peer, floor, False
        )
        if case == STRUCTURE[2]:
            ours = partial(F.information_structure, z, labels)
            compare(row, "`information_structure`", case, args.device, ours, peer, floor, False)
