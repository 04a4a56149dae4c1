import pickle

import lightning as L
import matplotlib
import pytest
import torch
from torchmetrics import MetricCollection

from lightning_softentropy import (
    Disentanglement,
    FixedTextStructure,
    InformationStructure,
    Regularity,
    SoftEntropy,
    Variation,
)
from lightning_softentropy import functional as F
from lightning_softentropy.metrics.reservoir import joined, lowest
from tests.ranks import on_ranks
from tests.reference import assert_values, contextual, plugin_only, zipf


class Fixed(FixedTextStructure):
    """Takes the others' arguments, for the text of ``data``. The mask says which rows of it a batch holds."""

    def __init__(self, dim, **options):
        _, labels, self.text = data()
        super().__init__(dim, {name: rows[self.text] for name, rows in labels.items()}, **options)

    def _place(self, z, mask):
        row = next((row for row in range(12) if torch.equal(self.text[row : row + len(mask)], mask)), 0)
        return z[mask], int(self.text[:row].sum())

    def update(self, z, labels=0, mask=None):
        super().update(*(z, labels) if mask is None else self._place(z, mask))

    def forward(self, z, labels, mask):
        return super().forward(*self._place(z, mask))


KINDS = [SoftEntropy, InformationStructure, Regularity, Variation, Disentanglement, Fixed]


def data(rows=12, seed=0):
    torch.manual_seed(seed)
    ids = zipf((rows, 64), 30)
    mask = torch.arange(64) < torch.randint(20, 65, (rows, 1))
    return contextual(ids, 16), F.ngram_labels(ids, mask), mask


def arguments(kind, z, labels, mask, rows=slice(None)):
    labels = {name: value[rows] for name, value in labels.items()}
    middle = [] if kind is SoftEntropy else [labels if kind in (InformationStructure, Fixed) else labels["bigram"]]
    return z[rows], *middle, mask[rows]


def expected(kind, z, labels, mask, **options):
    values = F.information_structure(z, labels, mask, **options)
    key = "plugin/entropy" if kind is SoftEntropy else f"{kind.__name__.lower()}/bigram"
    return values if kind in (InformationStructure, Fixed) else values[key]


def close(got, wanted):
    torch.testing.assert_close(got, wanted, atol=1e-5, rtol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_life_cycle(kind):
    z, labels, mask = batch = data()
    wanted = expected(kind, *batch, subspace_dim=8)
    metric = kind(16, subspace_dim=8)
    metric.update(*arguments(kind, *batch, slice(0, 3)))
    last = metric(*arguments(kind, *batch, slice(3, 7)))
    close(last, expected(kind, z[3:7], {k: v[3:7] for k, v in labels.items()}, mask[3:7], subspace_dim=8))
    if kind is not Fixed:  # which refuses a part of its text
        metric.compute()
    for copy in (metric.clone(), pickle.loads(pickle.dumps(metric))):
        copy.update(*arguments(kind, *batch, slice(7, None)))
        close(copy.compute(), wanted)
    rest = kind(16, subspace_dim=8)
    rest.update(*arguments(kind, *batch, slice(7, None)))
    rest.merge_state(metric)
    close(rest.compute(), wanted)
    metric.reset()
    metric.update(*arguments(kind, *batch))
    close(metric.compute(), wanted)
    assert not metric.state_dict()
    with pytest.raises(ValueError, match="other options"):
        metric.merge_state(kind(16, subspace_dim=8, seed=1))


@pytest.mark.parametrize("kind", KINDS)
def test_forward_is_differentiable_and_the_state_keeps_no_graph(kind):
    z, labels, mask = data()
    metric = kind(16)
    value = metric(*arguments(kind, z.requires_grad_(), labels, mask))
    (value["share/bigram"] if isinstance(value, dict) else value).backward()
    assert z.grad[mask].abs().sum() > 0 and (z.grad[~mask] == 0).all()
    states = [t for state in metric.metric_state.values() for t in (state if isinstance(state, list) else [state])]
    assert not any(state.requires_grad for state in states)


@pytest.mark.parametrize("kind", KINDS)
def test_bad_input_and_casts_leave_the_state(kind):
    batch = data()
    metric = kind(16)
    z, *rest = arguments(kind, *batch)
    metric.update(z, *rest)
    for call in (metric, metric.update):
        with pytest.raises(ValueError, match=r"shape \(\.\.\., 16\)"):
            call(z[..., :8], *rest)
    torch.nn.ModuleList([metric]).to(torch.bfloat16).half()
    close(metric.compute(), expected(kind, *batch))


@pytest.mark.parametrize("kind", KINDS)
def test_a_saved_state_loads_only_with_the_same_options(kind):
    metric, same, other = kind(16), kind(16), kind(16, seed=1)
    metric.persistent(True)
    metric.update(*arguments(kind, *data()))
    same.load_state_dict(metric.state_dict())
    close(same.compute(), metric.compute())
    with pytest.raises(ValueError, match="other options"):
        other.load_state_dict(metric.state_dict())


def test_the_assignments_that_the_first_release_saved_give_both_forms():
    z, labels, mask = batch = data()
    metric = InformationStructure(16)
    metric.persistent(True)
    metric.update(*batch)
    state = metric.state_dict()
    del state["cosines"], state["seen"]
    state["assignments"] = [F.soft_assign(z.flatten(0, 1), F.sample_points(16)) * mask.flatten()[:, None, None]]
    metric.reset()
    metric.load_state_dict(state)
    assert_values(metric.compute(), F.information_structure(z, labels, mask), 1e-3)


def test_a_state_of_the_first_release_keeps_that_releases_higher_cap():
    metric = InformationStructure(16)
    metric.persistent(True)
    state = metric.state_dict()
    assert metric.max_positions < 10**6
    metric.load_state_dict({("assignments" if name == "cosines" else name): value for name, value in state.items()})
    assert metric.max_positions == 2**27 // 50


@pytest.mark.parametrize("cap", [2048, 2500, 4096])
def test_padding_does_not_count_towards_the_cap(cap):
    ids = zipf((8, 128), 300).repeat(4, 1)  # repeated text, which is only recognised while all of it is kept
    z, mask = contextual(ids, 16), (torch.arange(128) < 64).expand(32, 128)
    metric = InformationStructure(16, max_positions=cap)
    for rows in torch.arange(32).split(3):
        metric.update(z[rows], F.ngram_labels(ids[rows], mask[rows]), mask[rows])
    close(metric.compute(), F.information_structure(z, F.ngram_labels(ids, mask), mask))


def test_a_resumed_sample_draws_new_tickets():
    first, second = (InformationStructure(4, max_positions=500) for _ in range(2))
    first.persistent(True)
    first.update(torch.randn(200, 4), {})
    second.load_state_dict(first.state_dict())
    second.update(torch.randn(200, 4), {})
    assert len(torch.cat(second.tickets).unique()) > 390


def test_a_fixed_text_must_be_given_whole():
    metric = FixedTextStructure(16, {"token": torch.arange(10) // 2})
    metric.update(torch.randn(6, 16))
    with pytest.raises(ValueError, match="10 positions, and 6 were given"):
        metric.compute()
    with pytest.raises(ValueError, match="not 6 from start=6"):
        metric.update(torch.randn(6, 16), start=6)


def test_thousands_of_bfloat16_updates_do_not_drift():
    z = (torch.randn(8, 16) + 1).bfloat16()
    metric = SoftEntropy(16).to(torch.bfloat16)
    for _ in range(2000):
        metric.update(z)
    close(metric.compute(), F.soft_entropy(z))


def test_plugin_form_and_min_count_are_judged_on_totals():
    batch = data()
    metric = Variation(16, adjusted=False, min_count=5)
    for row in range(12):
        metric.update(*arguments(Variation, *batch, slice(row, row + 1)))
    close(metric.compute(), F.information_structure(*batch, min_count=5)["plugin/variation/bigram"])


def test_collection_never_shares_state_across_options():
    z, labels, mask = batch = data()
    collection = MetricCollection({"a": Regularity(16), "b": Variation(16), "c": Variation(16, seed=1)})
    collection.update(z[:2], labels["bigram"][:2], mask[:2] & False)  # leaves states that look alike
    collection.update(z[:5], labels["bigram"][:5], mask[:5])
    collection(z[5:], labels["bigram"][5:], mask[5:])
    wanted = {"a": expected(Regularity, *batch), "b": expected(Variation, *batch)}
    close(collection.compute(), wanted | {"c": expected(Variation, *batch, seed=1)})


def test_label_sets_may_come_and_go_but_not_change_form():
    z, tags = torch.randn(200, 16), torch.randint(4, (200,))
    metric = InformationStructure(16)
    metric.update(z[:100], {"a": tags[:100]})
    metric.update(z[100:], {"b": tags[100:], "a": tags[100:]})
    with pytest.raises(ValueError, match="1 columns and now with 2"):
        metric(z, {"a": tags[:, None].expand(200, 2)})
    close(
        metric.compute(), F.information_structure(z, {"a": tags, "b": tags.masked_fill(torch.arange(200) < 100, -100)})
    )


@pytest.mark.parametrize("call", ["update", "forward"])
def test_past_the_cap_the_sample_is_uniform(call):
    metric = InformationStructure(4, max_positions=2000, num_points=4)
    for batch in range(40):
        slots = torch.arange(500)
        getattr(metric, call)(
            torch.randn(500, 4), {"at": torch.stack([slots * 0 + batch, slots // 10], 1)}, slots < 400
        )
        assert sum(map(len, metric.cosines)) <= 2500
    _, columns, tickets = joined(lowest(metric._chunks()[0], 2000))
    assert len(tickets) == 2000 and tickets.isfinite().all()
    for column in columns.T:
        assert column.bincount().min() > 25 and len(column.bincount()) == 40


@pytest.mark.parametrize("call", ["update", "forward"])
def test_past_the_cap_the_same_data_gives_the_same_values_after_a_reset(call):
    metric, z, ids = InformationStructure(4, max_positions=300), torch.randn(5, 200, 4), torch.randint(9, (5, 200))

    def epoch():
        metric.reset()
        for vectors, labels in zip(z, ids, strict=True):
            getattr(metric, call)(vectors, {"token": labels})
        return metric.compute()

    assert epoch() == epoch()


@pytest.mark.parametrize("kind", [SoftEntropy, InformationStructure, Fixed])
def test_plot(kind):
    matplotlib.use("agg")
    metric = kind(16)
    metric.update(*arguments(kind, *data()))
    figure, axes = metric.plot()
    assert axes.lines
    matplotlib.pyplot.close(figure)


def test_self_log():
    z, labels, mask = batch = data()

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.entropy, self.apart = SoftEntropy(16), Disentanglement(16)

        def validation_step(self, rows):
            self.entropy(z[rows], mask[rows])
            self.apart.update(z[rows], labels["bigram"][rows], mask[rows])
            self.log_dict({"entropy": self.entropy, "apart": self.apart})

    trainer = L.Trainer(logger=False, enable_progress_bar=False, precision="bf16-true", accelerator="cpu")
    (logged,) = trainer.validate(Module(), torch.utils.data.DataLoader(range(12), 5), verbose=False)
    assert_values(logged, {"entropy": expected(SoftEntropy, *batch), "apart": expected(Disentanglement, *batch)})


def _synced(rank):
    batch = z, labels, mask = data()
    results = {}
    for split in (3, 0):
        for kind in KINDS:
            metric = kind(16)
            rows = range(split) if rank == 0 else range(split, 12)
            for row in rows:
                metric.update(*arguments(kind, *batch, slice(row, row + 1)))
            metric.compute()
            if rank == 1:  # a cached result on the other rank would hang here
                metric.update(*arguments(kind, z if kind is SoftEntropy else z.double(), labels, mask & False))
            results[split, kind] = metric.compute()
    metric = InformationStructure(16)
    metric.update(z, {"ab"[rank]: labels[["token", "trigram"][rank]]}, mask)
    capped = InformationStructure(16, max_positions=200)
    capped.update(z + rank, labels, mask)
    with capped.sync_context():
        assert 200 <= sum(map(len, capped.tickets)) <= 202  # in all, and not from each rank
    return results, metric.compute()


def test_ranks_with_other_amounts_other_sets_or_nothing():
    (first, mixed), (second, also_mixed) = on_ranks(_synced)
    torch.testing.assert_close((first, mixed), (second, also_mixed), atol=0, rtol=0)
    for (_, kind), value in first.items():
        close(value, expected(kind, *data()))
    z, labels, mask = data()
    assert_values(mixed, plugin_only(F.information_structure(z, {"a": labels["token"], "b": labels["trigram"]}, mask)))
