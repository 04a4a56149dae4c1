import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_softentropy import FixedTextStructure
from lightning_softentropy import functional as F
from lightning_softentropy.functional.tables.grouping import stable_sort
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
    p = reference.assignments(z[2:], F.sample_points(32), F.calibrated_scale(32))
    for name, rows in labels.items():
        wanted = reference.adjusted(p, rows[2:], np.random.default_rng(0))
        assert_values(got, {f"disentanglement/{name}": wanted}, 0.015)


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
    from benchmarks.accuracy import SOURCES, errors

    adjusted, plugin, _ = errors(num_labels=3000, num_samples=64, seeds=1, sources=SOURCES[:2])
    assert adjusted.abs().mean() < 0.01 < 0.1 < plugin.abs().mean()


@pytest.mark.parametrize("options", [{}, {"num_points": 8}, {"scale": 100}, {"scale": torch.inf}, {"subspace_dim": 2}])
@pytest.mark.parametrize("width", [4, 128, 4096])
def test_the_ends_of_the_scale_at_any_width(width, options):
    options = {"subspace_dim": width // 2} if "subspace_dim" in options else options
    ids = zipf((4000,), 300)
    labels = F.ngram_labels(ids)
    table = F.information_structure(torch.randn(300, width)[ids], labels, **options)
    assert_values(table, {"share/token": 1, "variation/token": 0, "share/bigram": 0, "share/residual": 0}, 1e-4)
    assert_values(F.information_structure(torch.randn(4000, width), labels, **options), {"entropy": 1}, 0.03)
    line = torch.randn(width) * (1 + torch.rand(4000, 1))
    assert_values(F.information_structure(line, labels, **options), {"entropy": 0, "share/token": 0}, 1e-4)


def test_a_rotation_into_a_wider_space_moves_no_plain_key():
    ids = zipf((2048,), 100)
    z, labels = contextual(ids, 96) + 0.7, F.ngram_labels(ids, names=["token", "bigram"])

    def mean_over_draws(vectors):
        points = [F.sample_points(vectors.shape[-1], seed=seed) for seed in range(48)]
        return FixedTextStructure(vectors.shape[-1], labels, points=points)(vectors)

    narrow, wide = mean_over_draws(z), mean_over_draws(z @ torch.linalg.qr(torch.randn(2048, 96)).Q.T)
    assert_values(wide, {key: value for key, value in narrow.items() if "plugin" not in key}, 0.02)
    assert narrow["plugin/share/token"] - wide["plugin/share/token"] > 0.1


def test_a_given_scale_serves_both_forms():
    z, labels = torch.randn(500, 256) + 0.5, {"tag": torch.randint(5, (500,))}
    default, papers, calibrated = (F.information_structure(z, labels, scale=s) for s in (None, 100, "calibrated"))
    assert default["plugin/entropy"] == papers["plugin/entropy"] != calibrated["plugin/entropy"]
    assert default["entropy"] == calibrated["entropy"] != papers["entropy"]


@pytest.mark.parametrize("context", ["left", "right"])
@pytest.mark.parametrize("vocabulary", [2000, 40])
@pytest.mark.parametrize("kind", ["rows", "epoch", "header", "passage"])
def test_repeated_text_is_no_context(kind, vocabulary, context):
    ids = zipf((128, 128), vocabulary)
    ids = {
        "rows": ids[:43].repeat_interleave(3, 0),
        "epoch": ids[:64].repeat(2, 1),
        "header": torch.cat([ids[:1, :40].expand(128, -1), ids[:, 40:]], 1),
        "passage": torch.cat([ids[:32, :100].repeat_interleave(4, 0), ids[:, 100:]], 1),
    }[kind]
    z = torch.randn(vocabulary, 48)[ids] + torch.randn(128, 48)  # the token and the position, and no context
    values = F.information_structure(z, F.ngram_labels(ids, context=context))
    assert_values(values, {"share/bigram": 0, "share/trigram": 0}, 0.035)
    assert values["coverage/trigram"] < values["plugin/coverage/trigram"]


@pytest.mark.parametrize("seed", range(10))
def test_few_repeats_are_shrunk_towards_the_parent(seed):
    torch.manual_seed(seed)
    ids = zipf((500,), 5000)
    values = F.information_structure(contextual(ids, 32, context=0) + 2, F.ngram_labels(ids))
    assert abs(values["share/trigram"]) < 0.1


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


def test_float32_rows_of_very_common_labels_stay_as_exact_as_float64():
    tags = torch.randint(2, (60_000,))
    z = torch.randn(2, 16)[tags]  # equal terms, whose rounding errors do not cancel
    assert_values(F.information_structure(z, {"tag": tags}), F.information_structure(z.double(), {"tag": tags}), 1e-5)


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
