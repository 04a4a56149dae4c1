import math
from unittest import mock

import numpy as np
import pytest
import torch
from torch.nn.functional import normalize

from lightning_softentropy import SoftEntropyLoss
from lightning_softentropy import functional as F
from lightning_softentropy.functional.points import Stream, derive_seed
from lightning_softentropy.losses import LEANING_FACTOR
from tests.ranks import on_ranks


def leaning_by_the_book(z, step):
    """The leaning form as its documentation gives it, with every vector centred and normalised."""
    random = F.sample_points(z.shape[-1], seed=derive_seed(0, Stream.TRAIN, step, 0))[0].double()
    u = normalize(z, dim=1)
    m = u.detach().mean(0)
    covariance = u.detach().T.cov(correction=0)
    half = normalize(torch.cat([m[:, None], covariance @ random[:, :25], random[:, 26:]], 1), dim=0)
    points = torch.cat([half, -half], 1)

    def entropy(vectors):
        return torch.special.entr((4 * vectors @ points).softmax(1).mean(0)).sum() / math.log(100)

    centred = (u - m) / ((u - m).square().sum(1, keepdim=True) + 1e-4).sqrt()
    return LEANING_FACTOR * (0.25 * (1 - entropy(u)) + 0.75 * (1 - m @ m) * (1 - entropy(centred)))


@pytest.mark.parametrize(("positions", "width"), [(7, 3), (300, 64), (50, 700), (20_000, 40)])
def test_the_leaning_form_has_the_value_and_gradient_of_its_definition(positions, width):
    z = (torch.randn(positions, width) * torch.rand(width) ** 4 + 0.1).double()
    mask = torch.rand(positions) > 0.2
    z = z.masked_fill(~mask[:, None], torch.nan).requires_grad_()
    got, wanted = SoftEntropyLoss()(z, mask, step=3), leaning_by_the_book(z[mask], 3)
    torch.testing.assert_close(got, wanted)
    torch.testing.assert_close(*(torch.autograd.grad(loss, z) for loss in (got, wanted)))
    torch.testing.assert_close(SoftEntropyLoss()(z.float(), mask, step=3), wanted.float(), rtol=1e-4, atol=1e-4)


def test_the_leaning_form_is_the_same_in_a_wider_space():
    z = torch.randn(2000, 128) * 0.9 ** torch.arange(128) + 0.1
    wide = z @ torch.linalg.qr(torch.randn(2048, 128)).Q.T
    narrow, wide = (sum(SoftEntropyLoss()(vectors, step=step).item() for step in range(8)) for vectors in (z, wide))
    assert wide == pytest.approx(narrow, rel=0.15)


@pytest.mark.parametrize("sign", [1, -1])
def test_descent_spreads_vectors_and_ascent_crowds_them(sign):
    def cosine_and_rank(z):
        spectrum = torch.linalg.svdvals(z)
        return normalize(z, dim=1).mean(0).square().sum(), torch.special.entr(spectrum / spectrum.sum()).sum().exp()

    start = torch.randn(400, 256) * 0.97 ** torch.arange(256) + 0.1
    z, loss = start.clone().requires_grad_(), SoftEntropyLoss()
    optimizer = torch.optim.Adam([z], 0.01)
    for _ in range(40):
        optimizer.zero_grad()
        (sign * loss(z)).backward()
        optimizer.step()
    (cosine, rank), (old_cosine, old_rank) = cosine_and_rank(z.detach()), cosine_and_rank(start)
    assert (cosine / old_cosine) ** sign < 0.5 and (rank / old_rank) ** sign > 1.1


@pytest.mark.parametrize("form", ["leaning", "plain"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", ["zeros", "some zeros", "equal", "opposite", "one", "none", "width one"])
def test_degenerate_vectors_give_finite_values_and_gradients(kind, dtype, form):
    row = torch.randn(1, 16)
    z = {
        "zeros": torch.zeros(9, 16),
        "some zeros": torch.cat([torch.zeros(3, 16), torch.randn(6, 16)]),
        "equal": row.repeat(9, 1),
        "opposite": torch.cat([row, -row]),
        "one": row,
        "none": row[:0],
        "width one": torch.randn(9, 1),
    }[kind]
    z = z.to(dtype).requires_grad_()
    loss = SoftEntropyLoss(form=form)(z)
    loss.backward()
    assert loss.isfinite() and z.grad.isfinite().all()


@pytest.mark.parametrize(
    "options",
    [{"target": 0.5}, {"resample": False}, {"num_points": 9}, {"scale": 20}, {"subspace_dim": 8}],
    ids=str,
)
def test_an_option_of_the_plain_form_chooses_it(options):
    z = torch.randn(30, 16)
    assert SoftEntropyLoss(**options)(z) == SoftEntropyLoss(form="plain", **options)(z)
    with pytest.raises(ValueError, match=next(iter(options))):
        SoftEntropyLoss(form="leaning", **options)


def test_the_plain_form_is_the_papers_entropy():
    z, mask = torch.randn(4, 9, 16) + 1, torch.rand(4, 9) > 0.3
    entropy = F.soft_entropy(z, mask, subspace_dim=8, seed=2)
    options = {"resample": False, "subspace_dim": 8, "seed": 2}
    torch.testing.assert_close(SoftEntropyLoss(**options)(z, mask), 1 - entropy)
    torch.testing.assert_close(SoftEntropyLoss(target=0.2, **options)(z, mask), (entropy - 0.2) ** 2)
    entropy = F.soft_entropy(z, mask, seed=derive_seed(0, Stream.TRAIN, 5, 0))
    torch.testing.assert_close(SoftEntropyLoss(form="plain")(z, mask, step=5), 1 - entropy)


@pytest.mark.parametrize("target", [None, 0.5])
def test_gradcheck(target):
    loss = SoftEntropyLoss(target=target, subspace_dim=3, num_points=6)
    z, mask = torch.randn(2, 5, 6, dtype=torch.float64, requires_grad=True), torch.rand(2, 5) > 0.3
    assert torch.autograd.gradcheck(lambda z: loss(z, mask, step=4), z)


def test_integers_of_any_type_choose_the_same_points():
    z = torch.randn(30, 16)
    assert len({SoftEntropyLoss(seed=n)(z, step=n).item() for n in (3, np.int64(3), torch.tensor(3))}) == 1


def test_new_points_each_step_from_a_private_generator():
    z, loss = torch.randn(30, 16), SoftEntropyLoss()
    state = torch.get_rng_state()
    values = [loss(z).item() for _ in range(4)]
    assert len(set(values)) == 4 and torch.equal(state, torch.get_rng_state())
    assert SoftEntropyLoss()(z, step=2).item() == values[2]
    assert loss.eval()(z) == loss(z)
    assert not torch.nn.Sequential(SoftEntropyLoss(points=F.sample_points(16))).state_dict()


@pytest.mark.parametrize("valid", [0, 1])
def test_next_to_no_positions(valid):
    z = torch.randn(5, 16, requires_grad=True)
    loss = SoftEntropyLoss()(z, torch.arange(5) < valid)
    loss.backward()
    assert loss.isfinite() and z.grad.isfinite().all() and (z.grad[valid:] == 0).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [({"target": 3}, r"\[0, 1\]"), ({"scale": math.inf}, "no gradient"), ({"form": "old"}, "plain")],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        SoftEntropyLoss(**options)


def _gradient(rank, lengths, form):
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(8, 16), torch.randn(2, 20, 8)
    mask = torch.arange(20) < torch.tensor(lengths)[:, None]
    rows = slice(None) if rank is None else rank
    model = layer if rank is None else torch.nn.parallel.DistributedDataParallel(layer)
    loss = SoftEntropyLoss(form=form)(model(x[rows]), mask[rows])
    loss.backward()
    return loss.detach(), layer.weight.grad


def _gradients(rank):
    cases = [(lengths, form) for lengths in [(20, 3), (0, 11)] for form in ("leaning", "plain")]
    return [_gradient(rank, *case) for case in cases]


def test_two_ranks_give_the_gradient_of_the_joined_batch():
    for results in on_ranks(_gradients):
        torch.testing.assert_close(results, _gradients(None), atol=1e-5, rtol=1e-4)


def _collectives(rank):
    layers = [[(torch.randn(9, width, requires_grad=True), None)] for width in (16, 16, 40)]
    with mock.patch("torch.distributed.all_reduce", wraps=torch.distributed.all_reduce) as all_reduce:
        SoftEntropyLoss().over_layers(layers, 0)[0].backward()
    return all_reduce.call_count


def test_all_layers_share_two_collectives():
    assert list(on_ranks(_collectives)) == [2, 2]
