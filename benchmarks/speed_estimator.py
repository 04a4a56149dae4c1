"""The functions and the Metrics, beside the authors' package and the bare matrix product."""

import random
from functools import partial
from typing import NamedTuple

import torch
from soft_entropy.accumulator import SoftEntropyAccumulator
from soft_entropy.pytorch import soft_entropy as peer_entropy
from timing import duration, in_turn, megabytes, peak_bytes, table

from lightning_softentropy import InformationStructure, SoftEntropy
from lightning_softentropy import functional as F

F32, BF16 = torch.float32, torch.bfloat16
COLUMNS = ("Work", "Positions x width", "Ours", "Peer", "Speed-up", "Over the floor", "Our memory", "Peer's")


class Case(NamedTuple):
    positions: int
    width: int
    dtype: torch.dtype = F32
    subspace: int | None = None
    batch: int | None = None  # positions in each update of a Metric; default: all

    def __str__(self):
        notes = {"bf16": self.dtype == BF16, "subspaces": self.subspace, f"in batches of {self.batch}": self.batch}
        return ", ".join([f"{self.positions:,} x {self.width:,}", *(note for note, given in notes.items() if given)])


def drawn(seed, count, widths):
    """Return shapes that nobody has tuned to."""
    rng = random.Random(seed)
    return [Case(rng.randrange(16_000, 60_000), rng.choice(widths)) for _ in range(count)]


def compare(row, work, case, device, ours, peer, floor, peer_memory=True):
    rivals = {"ours": ours, "floor": floor} | ({"peer": peer} if peer and not case.subspace else {})
    times = in_turn(rivals, device, seconds=1.0 if peer_memory else 2.0)
    against = [duration(times["peer"]), f"{times['peer'] / times['ours']:.1f}x"] if "peer" in times else ["", ""]
    memory = megabytes(peak_bytes(peer, device)) if "peer" in times and peer_memory else ""
    over = f"{times['ours'] / times['floor']:.2f}x"
    row(work, str(case), duration(times["ours"]), *against, over, megabytes(peak_bytes(ours, device)), memory)


def inputs(case, device):
    """Return vectors, and the matrix product that no implementation can avoid, in float32."""
    positions, width, dtype, subspace, _ = case
    z, points = torch.randn(positions, width, device=device), F.sample_points(width, subspace_dim=subspace).to(device)
    product = partial(torch.bmm, z.unflatten(1, points.shape[:2]).transpose(0, 1), points)
    return z.to(dtype), product if subspace else partial(torch.mm, z, points[0])


def streamed(metric, batches):
    metric.reset()
    for batch in batches:
        metric.update(*batch)
    return metric.compute()


def backward(function, z):
    return torch.autograd.grad(function(z), z)


def entropy(args):
    row = table(*COLUMNS)

    # The peer gets float32, which it needs to be accurate, and its cheaper calibration.
    def peer(z):
        return peer_entropy(z.float(), 50, calibration="leading_order")

    usual = Case(16384, 768)
    cases = [Case(256, 128), Case(16384, 128), usual, Case(16384, 768, BF16), Case(16384, 768, subspace=32)]
    for case in [*cases, *drawn(args.seed, 3, range(512, 2049, 64)), Case(16384, 4096)]:
        z, floor = inputs(case, args.device)
        ours = partial(F.soft_entropy, z, subspace_dim=case.subspace)
        compare(row, "`soft_entropy`", case, args.device, ours, partial(peer, z), floor)
    z, floor = inputs(usual, args.device)
    ours = partial(streamed, SoftEntropy(usual.width).to(args.device), [(part,) for part in z.split(2048)])
    compare(row, "`SoftEntropy`", usual._replace(batch=2048), args.device, ours, partial(peer, z), floor)
    z = z.detach().requires_grad_()
    rivals = partial(backward, F.soft_entropy, z), partial(backward, peer, z), lambda: (floor(), floor())
    compare(row, "`soft_entropy` with backward", usual, args.device, *rivals)


def in_batches(case, z, labels):
    runs = [slice(start, start + (case.batch or len(z))) for start in range(0, len(z), case.batch or len(z))]
    return [(z[run], {name: rows[run] for name, rows in labels.items()}) for run in runs]


def accumulate(accumulator, batches):
    accumulator.reset()
    for batch in batches:
        accumulator.update(*batch)
    return accumulator.results()


def structure(args):
    row = table(*COLUMNS)
    whole = [Case(16384, 128), Case(16384, 768), Case(65536, 768), *drawn(args.seed, 2, range(128, 1025, 64))]
    size = random.Random(args.seed).choice([512, 1024, 2048, 4096])
    cases = [*whole, *(case._replace(batch=size) for case in [Case(16384, 640), *whole[-2:]])]
    for case in [Case(256, 128), *cases, Case(16384, 768, subspace=32)]:
        z, floor = inputs(case, args.device)
        ids = args.ids[: case.positions + 2].to(args.device)
        labels = {name: rows[2:] for name, rows in F.ngram_labels(ids).items()}
        codes = {name: (rows * 60000 ** torch.arange(rows.shape[1]).to(rows)).sum(1) for name, rows in labels.items()}
        metric = InformationStructure(case.width, subspace_dim=case.subspace).to(args.device)
        ours = partial(streamed, metric, in_batches(case, z, labels))
        peer = partial(accumulate, SoftEntropyAccumulator(case.width, 50, backend="torch"), in_batches(case, z, codes))
        compare(row, "`InformationStructure`", case, args.device, ours, peer, floor, peer_memory=False)
