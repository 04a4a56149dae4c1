import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_softentropy import functional as F
from lightning_softentropy.functional.tables.grouping import stable_sort
from lightning_softentropy.functional.tables.rows import add_rows
from tests import reference
from tests.reference import assert_values, contextual, zipf

SIX = ["token", "bigram", "trigram", "next_token", "next_bigram", "next_trigram"]


@pytest.mark.parametrize(("subspace", "min_count"), [(None, 1), (16, 3)])
def test_plugin_matches_reference(subspace, min_count):
    ids = zipf((8, 128), 50)
    z, mask = contextual(ids, 32), torch.arange(128) < torch.randint(60, 129, (8, 1))
    labels = F.ngram_labels(ids, mask, names=SIX) | {"tag": (ids % 5).masked_fill(ids % 7 == 0, -100)}
    got = F.information_structure(z, labels, mask, subspace_dim=subspace, min_count=min_count)
    p = reference.assignments(z[mask], F.sample_points(32, subspace_dim=subspace))
    wanted = reference.plugin(p, {name: rows[mask] for name, rows in labels.items()}, min_count)
    assert_values(got, wanted)
    assert set(got) == {*wanted, *(key.removeprefix("plugin/") for key in wanted)}


def test_plugin_matches_the_authors_package():
    accumulator = pytest.importorskip("soft_entropy.accumulator")
    ids = zipf((3000,), 200)
    z, pairs = contextual(ids, 64), torch.stack([ids, ids.roll(1)], 1)
    peer = accumulator.SoftEntropyAccumulator(64, n_bins=50, backend="torch")
    peer.update(z, {"token": ids, "bigram": ids * 200 + ids.roll(1)})
    got = F.information_structure(z, {"token": ids, "bigram": pairs}, points=peer.w.T[None], scale=1 / peer.temp)
    names = {"H(Z)": "entropy", "I(X;Z)": "information", "regularity": "disentanglement"}
    wanted = {"plugin/" + "/".join(names.get(p, p) for p in k.split("/")): v for k, v in peer.results().items()}
    assert_values(got, wanted)


def test_adjusted_matches_reference_within_shuffle_noise():
    ids = zipf((8192,), 300)
    z, labels = contextual(ids, 32), F.ngram_labels(ids)
    got = F.information_structure(z, labels)
    p = reference.assignments(z[2:], F.sample_points(32))
    for name, rows in labels.items():
        wanted = reference.adjusted(p, rows[2:], np.random.default_rng(0))
        assert_values(got, {f"disentanglement/{name}": wanted[0], f"variation/{name}": wanted[1]}, 0.012)


@pytest.mark.parametrize("seed", range(3))
def test_no_structure_where_there_is_none(seed):
    torch.manual_seed(seed)
    ids = zipf((16384,))
    labels = F.ngram_labels(ids)
    shuffled = F.information_structure(contextual(ids, 64)[torch.randperm(16384)], labels)
    assert_values(shuffled, {f"{key}/{name}": 0 for key in ("disentanglement", "regularity") for name in labels}, 0.02)
    assert shuffled["plugin/disentanglement/trigram"] > 0.5
    lexical = F.information_structure(contextual(ids, 64, context=0), labels)
    assert_values(lexical, {"share/bigram": 0, "share/trigram": 0}, 0.02)
    assert lexical["share/token"] > 0.3
    assert sum(lexical[f"share/{name}"] for name in [*labels, "residual"]).item() == pytest.approx(1, abs=1e-6)


def test_adjusted_is_near_monte_carlo_truth():
    from benchmarks.accuracy import errors

    adjusted, plugin = errors(num_labels=100, num_samples=300)
    assert adjusted.abs().mean() < 0.06 < plugin.abs().mean()


def test_adjusted_equals_plugin_when_labels_fix_the_vectors():
    ids = zipf((4000,))
    values = F.information_structure(contextual(ids, 32, 0, 0), F.ngram_labels(ids))
    assert_values(values, {key: values[f"plugin/{key}"] for key in values if "plugin" not in key})


@pytest.mark.parametrize("seed", range(12))
def test_a_collapsed_layer_has_no_structure(seed):
    z = torch.randn(16, generator=torch.Generator().manual_seed(seed)).expand(2000, 16)
    values = F.information_structure(z, F.ngram_labels(zipf((2000,))))
    assert_values(values, {key: 0 for key in values if key.startswith(("disent", "regul", "inform"))}, 0.02)


def test_labels_seen_once_explain_nothing():
    values = F.information_structure(torch.randn(100, 8), {"id": torch.arange(100)})
    assert_values(values, {"disentanglement/id": 0, "regularity/id": 0, "coverage/id": 0})


@pytest.mark.parametrize("count", [0, 5])
def test_nothing_labelled_gives_zeros(count):
    values = F.information_structure(torch.randn(count, 8), {"tag": torch.full((count, 2), -100)})
    assert_values(values, {key: 0 for key in values if "tag" in key}, 0)


@given(
    st.lists(st.sampled_from([-(2**63), -1, 0, 1, 2**31, 2**32, 2**62, 2**63 - 1]), min_size=3, max_size=3, unique=True)
)
def test_no_rows_are_merged_by_overflow(values):
    generator = torch.Generator().manual_seed(0)
    rows, z = torch.randint(3, (200, 3), generator=generator), torch.randn(200, 8, generator=generator)
    got = F.information_structure(z, {"rows": torch.tensor(values)[rows]})
    assert_values(got, reference.plugin_only(F.information_structure(z, {"rows": rows})))


def test_a_set_does_not_depend_on_the_others():
    ids = zipf((2000,), 40)
    z, labels = contextual(ids, 16), F.ngram_labels(ids)
    assert_values(F.information_structure(z, labels), F.information_structure(z, {"trigram": labels["trigram"]}), 1e-7)


@given(st.lists(st.sampled_from([0, 1, 7, 2**56, 2**60, 2**63 - 1]), max_size=40))
def test_the_packed_sort_is_stable_and_never_overflows(keys):
    ordered, moved = stable_sort(np.array(keys, dtype=np.int64))
    assert list(zip(ordered, moved, strict=True)) == sorted((key, index) for index, key in enumerate(keys))


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("count", [0, 50])
def test_both_ways_of_adding_rows_give_the_values_and_gradients_of_a_dense_product(fused, count):
    rows, sources = torch.randint(7, (2, count))
    values, start = torch.randn(9, 3, dtype=torch.float64, requires_grad=True), torch.randn(7, 3, dtype=torch.float64)
    wanted = start + torch.eye(7).double()[:, rows] @ torch.eye(9).double()[sources] @ values
    add_rows(got := start.clone(), rows, values, sources, fused)
    torch.testing.assert_close(got, wanted)
    torch.testing.assert_close(*(torch.autograd.grad(table.square().sum(), values) for table in (got, wanted)))


def test_gradcheck():
    z = torch.randn(24, 4, dtype=torch.float64, requires_grad=True)
    labels = {"pair": torch.randint(2, (24, 2)), "id": torch.arange(24)}

    def values(z):
        return torch.stack(
            list(F.information_structure(z, labels, torch.arange(24) != 3, num_points=5, scale=3).values())
        )

    assert torch.autograd.gradcheck(values, z)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ({"tag": torch.ones(2, 3)}, "'tag' must be a tensor of integers, got torch.float32"),
        ({"tag": torch.ones(2, dtype=torch.long)}, r"shape \(2,\), but the positions have shape \(2, 3\)"),
        (torch.ones(2, 3, dtype=torch.long), "map names to tensors"),
        ({"residual": torch.ones(2, 3, dtype=torch.long)}, "other than"),
    ],
)
def test_bad_labels(labels, message):
    with pytest.raises((ValueError, TypeError), match=message):
        F.information_structure(torch.ones(2, 3, 8), labels)
