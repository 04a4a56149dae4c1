import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate

from lightning_softentropy import functional as F
from tests import reference


@given(st.integers(1, 70), st.sampled_from([(6, None), (6, 3), (33, None), (35, 7)]), st.sampled_from([1.0, 100.0]))
def test_matches_reference(count, shape, scale):
    dim, subspace = shape
    z = torch.randn(count, dim, generator=torch.Generator().manual_seed(count))
    points = F.sample_points(dim, 11, subspace_dim=subspace, seed=3)
    wanted = reference.assignments(z, points, scale)
    torch.testing.assert_close(F.soft_assign(z, points, scale), torch.tensor(wanted).float(), atol=3e-5, rtol=0)
    got = F.soft_entropy(z, num_points=11, subspace_dim=subspace, seed=3, scale=scale)
    assert got.item() == pytest.approx(reference.entropy(wanted.mean(0)).mean(), abs=1e-5)


@pytest.mark.parametrize("subspace", [None, 32])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_tiles_and_written_out_backward_match_plain_torch(subspace, dtype):
    z = (torch.randn(3, 3001, 96) + 0.3).to(dtype).requires_grad_()
    mask = torch.rand(3, 3001) > 0.2
    points = F.sample_points(96, subspace_dim=subspace).double()
    wide = z.detach().double().requires_grad_()
    units = torch.nn.functional.normalize(wide[mask].unflatten(-1, points.shape[:2]), dim=-1)
    p = (100 * torch.einsum("nsw,swb->nsb", units, points)).softmax(-1).mean(0)
    wanted = torch.special.entr(p).sum(-1).mean() / math.log(50)
    got = F.soft_entropy(z, mask, subspace_dim=subspace)
    (1000 * (got + wanted)).backward()
    assert got.dtype == torch.float32
    assert got.item() == pytest.approx(wanted.item(), abs=1e-6)
    assert F.soft_entropy(z.detach(), mask, subspace_dim=subspace).item() == pytest.approx(wanted.item(), abs=1e-6)
    assert (z.grad - wide.grad).norm() / wide.grad.norm() < max(torch.finfo(dtype).eps, 2e-5)


@pytest.mark.parametrize("subspace", [None, 3])
def test_gradcheck(subspace):
    z = torch.randn(7, 6, dtype=torch.float64, requires_grad=True)
    points = F.sample_points(6, 5, subspace_dim=subspace).double().requires_grad_()
    mask = torch.tensor([1, 1, 0, 1, 1, 0, 1])
    assert torch.autograd.gradcheck(lambda z, p: F.soft_entropy(z, mask, points=p, scale=5.0), (z, points))
    assert torch.autograd.gradcheck(lambda z, p: F.soft_assign(z.T.T, p, 5.0), (z, points))


def test_padding_may_hold_anything():
    z = torch.randn(10, 8)
    mask = torch.arange(10) < 6
    padded = z.masked_fill(~mask[:, None], math.nan).requires_grad_()
    value = F.soft_entropy(padded, mask)
    value.backward()
    assert value.item() == pytest.approx(F.soft_entropy(z[:6]).item(), abs=1e-6)
    assert (padded.grad[6:] == 0).all() and padded.grad[:6].abs().sum() > 0


@pytest.mark.parametrize("size", [0.0, 6e-8, 1e-4, 65504.0])
@pytest.mark.parametrize("count", [1, 2, 50])
def test_zero_vectors_and_half_extremes_are_finite(size, count):
    z = (torch.randn(count, 16).sign() * size).half().requires_grad_()
    value = F.soft_entropy(z)
    value.backward()
    assert value.isfinite() and z.grad.isfinite().all()


@pytest.mark.parametrize("bad", [math.nan, math.inf, 1e30])
@pytest.mark.parametrize("scale", [100.0, math.inf])
def test_a_diverged_vector_gives_nan(bad, scale):
    z = torch.randn(20, 8)
    z[3, 2] = bad
    assert F.soft_entropy(z, scale=scale).isnan()
    values = F.information_structure(z, {"token": torch.arange(20)}, scale=scale)
    assert all(value.isnan() for key, value in values.items() if "coverage" not in key)


def test_hard_scale_is_the_nearest_point():
    z, points = torch.randn(200, 8), F.sample_points(8)
    assert torch.equal(F.soft_assign(z, points, math.inf)[:, 0].argmax(-1), (z @ points[0]).argmax(-1))
    assert set(F.soft_assign(z, points, math.inf).unique().tolist()) == {0, 1}


@pytest.mark.parametrize(("dim", "count"), [(2, 50), (3, 50), (32, 50), (128, 1000), (768, 50), (12288, 2)])
def test_calibrated_scale_has_the_stated_divergence(dim, count):
    k = F.calibrated_scale(dim, count)

    def mean(f):
        def weighted(angle):
            return f(math.cos(angle)) * math.sin(angle) ** (dim - 2)

        return integrate.quad(weighted, 0, math.pi, points=[0.01, 0.1, 1.4, 1.55, 1.6], epsabs=0, limit=200)[0]

    mass = mean(lambda c: math.exp(k * (c - 1)))
    divergence = k * mean(lambda c: (c - 1) * math.exp(k * (c - 1))) / mass - math.log(mass / mean(lambda c: 1))
    assert divergence == pytest.approx(math.log(count), rel=1e-5)


def test_calibrated_scale_uses_the_width_of_a_slice():
    z = torch.randn(30, 64)
    assert F.soft_entropy(z, scale="calibrated", subspace_dim=16) == F.soft_entropy(
        z, scale=F.calibrated_scale(16), subspace_dim=16
    )


def test_ambient_settings_change_nothing():
    z = torch.randn(100, 24)
    with torch.inference_mode():
        wanted = F.soft_entropy(z, seed=77).item()
    state = torch.get_rng_state()
    torch.set_default_dtype(torch.bfloat16)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu"):
            got = F.soft_entropy(z.requires_grad_(), seed=77)
            got.backward()
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_default_dtype(torch.float32)
        torch.set_float32_matmul_precision("highest")
    assert got.item() == wanted
    assert torch.equal(state, torch.get_rng_state())


def test_backward_saves_no_copy_of_z():
    z = torch.randn(64, 256, requires_grad=True)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        F.soft_entropy(z)
    assert {t.data_ptr() for t in saved if t.numel() >= z.numel()} == {z.data_ptr()}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"z": torch.ones(3, 8, dtype=torch.long)}, "floating-point"),
        ({"z": (torch.ones(3, 8),)}, "one hidden state"),
        ({"mask": torch.ones(8)}, r"mask must have shape \(3,\)"),
        ({"subspace_dim": 3}, r"does not divide the width 8. Use one of \[2, 4, 8\]"),
        ({"num_points": 1}, "at least 2"),
        ({"scale": 0}, "positive"),
        ({"scale": "auto"}, "calibrated"),
        ({"points": torch.ones(8, 50)}, "slices, slice width"),
        ({"points": torch.ones(1, 4, 50)}, "cover width 4"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        F.soft_entropy(**{"z": torch.ones(3, 8), **arguments})
