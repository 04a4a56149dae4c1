import math

import pytest
import torch

from lightning_softentropy import SoftEntropyLoss
from lightning_softentropy import functional as F
from tests.ranks import on_ranks


def test_value():
    z, mask = torch.randn(4, 9, 16) + 1, torch.rand(4, 9) > 0.3
    entropy = F.soft_entropy(z, mask, subspace_dim=8, seed=2)
    options = {"resample": False, "subspace_dim": 8, "seed": 2}
    torch.testing.assert_close(SoftEntropyLoss(**options)(z, mask), 1 - entropy)
    torch.testing.assert_close(SoftEntropyLoss(target=0.2, **options)(z, mask), (entropy - 0.2) ** 2)


@pytest.mark.parametrize("target", [None, 0.5])
def test_gradcheck(target):
    loss = SoftEntropyLoss(target=target, subspace_dim=3, num_points=6)
    z, mask = torch.randn(2, 5, 6, dtype=torch.float64, requires_grad=True), torch.rand(2, 5) > 0.3
    assert torch.autograd.gradcheck(lambda z: loss(z, mask, step=4), z)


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


@pytest.mark.parametrize(("options", "message"), [({"target": 3}, r"\[0, 1\]"), ({"scale": math.inf}, "no gradient")])
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        SoftEntropyLoss(**options)


def _gradient(rank, lengths):
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(8, 16), torch.randn(2, 20, 8)
    mask = torch.arange(20) < torch.tensor(lengths)[:, None]
    rows = slice(None) if rank is None else rank
    model = layer if rank is None else torch.nn.parallel.DistributedDataParallel(layer)
    loss = SoftEntropyLoss()(model(x[rows]), mask[rows])
    loss.backward()
    return loss.detach(), layer.weight.grad


@pytest.mark.parametrize("lengths", [(20, 3), (0, 11)])
def test_two_ranks_give_the_gradient_of_the_joined_batch(lengths):
    for result in on_ranks(_gradient, lengths):
        torch.testing.assert_close(result, _gradient(None, lengths), atol=1e-6, rtol=1e-4)
