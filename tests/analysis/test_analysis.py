import dataclasses
import json
import math
from itertools import accumulate

import lightning as L
import pytest
import torch
from torch import nn

from lightning_softentropy import Report, analyze
from lightning_softentropy import functional as F
from lightning_softentropy.analysis import measurement
from lightning_softentropy.analysis.analyze import runtime_of
from lightning_softentropy.analysis.options import Settings
from lightning_softentropy.analysis.probe import Probe
from lightning_softentropy.capture.batches import Batch
from lightning_softentropy.reporting.figures import pixels
from tests import zoo
from tests.ranks import on_ranks
from tests.reference import assert_values, contextual, zipf
from tests.zoo import text, tiny


def test_subspace_view_stands_beside_the_layer_view():
    model, batch = tiny().eval(), text()
    points = F.sample_points(32, subspace_dim=8)
    report = analyze(model, [batch], subspace_dim=8, points=points, min_count=2, context="right")
    labels = F.ngram_labels(*batch.values(), context="right")
    z = model.transformer(**batch).last_hidden_state.detach()
    wanted = F.information_structure(z, labels, batch["attention_mask"], points=points, min_count=2)
    assert_values(report.layers[-1], {f"subspace/{key}": value for key, value in wanted.items()})
    assert_values(report.summary, analyze(model, [batch], min_count=2, context="right").summary, 1e-9)


def test_standard_errors_match_the_spread_over_texts_and_seeds():
    tables, reports = torch.randn(2, 5000, 32), []
    for seed in range(30):
        ids = zipf((128, 64), 5000)
        z = tables[0][ids] + 0.5 * tables[1][ids.roll(1, 1)] + 0.5 * torch.randn(128, 64, 32) + 0.5
        reports.append(analyze(nn.Identity(), [(ids, z)], forward_fn=lambda _, batch: [batch[1]] * 4, seed=seed))
    for key in ("entropy", "share/token", "share/bigram", "share/trigram", "variation/token"):
        spread = torch.tensor([report.summary[key] for report in reports]).std()
        assert 0.65 < torch.tensor([report.stderr[key] for report in reports]).mean() / spread < 2, key
    assert math.isnan(analyze(tiny(), [text()], num_draws=1).stderr["entropy"])


def test_geometry():
    model, batch = tiny().eval(), text()
    z = model.transformer(**batch).last_hidden_state[batch["attention_mask"] == 1].detach().double()
    cosines = nn.functional.cosine_similarity(z[None], z[:, None], dim=-1)[~torch.eye(len(z), dtype=torch.bool)]
    weights = torch.linalg.svdvals(z) / torch.linalg.svdvals(z).sum()
    last = analyze(model, zoo.loader(), geometry=True).layers[-1]
    assert last["mean_cosine"] == pytest.approx(cosines.mean().item(), abs=1e-5)
    assert last["effective_rank"] == pytest.approx(torch.special.entr(weights).sum().exp().item(), rel=1e-3)


def test_report_tables_and_pictures():
    class Tokenizer:
        def decode(self, ids):
            return "-".join(map(str, ids))

    ids = torch.tensor([3, 4, 5, 6]).repeat(40, 4)
    z = torch.randn(7, 32)[ids] + torch.randn(40, 16, 32) * (ids == 5)[..., None]
    names = ["token", "bigram", "next_token"]
    report = analyze(nn.Identity(), [(ids, z)], forward_fn=lambda _, batch: [batch[1]] * 2, labels=names)
    assert report.label_variation("token", Tokenizer())["label"][0] == "5"
    assert report.label_variation("bigram", Tokenizer()).iloc[0][["label", "count"]].tolist() == ["4-5", 160]
    assert report.table().loc["1", "optimality/token"] == report.summary["optimality/token"]
    assert Report(**json.loads(json.dumps(dataclasses.asdict(report)))) == report
    for figure in (report.plot_layers(), report.plot_information_plane()):
        assert pixels(figure).std() > 0
    with pytest.raises(ValueError, match="next_token"):
        analyze(tiny(), [text()]).plot_information_plane()


def test_a_memory_budget_holds_and_costs_little_accuracy(monkeypatch):
    ids = zipf((512, 128), 5000)
    batches = [(ids, contextual(ids, 32), contextual(ids, 32, context=1))]
    options = {"forward_fn": lambda _, batch: [batch[1], batch[2]] * 4, "num_draws": 2}
    exact = analyze(nn.Identity(), batches, **options)
    sizes = []
    fill = measurement.Measurement._fill

    def noting(self, *args):
        fill(self, *args)
        sizes.append(sum(s.metric.totals.nbytes + s.metric.labels.nbytes for stacks in self.passes for s in stacks))

    monkeypatch.setattr(measurement.Measurement, "_fill", noting)
    budget = 10_000_000
    sampled = analyze(nn.Identity(), batches, memory_budget=budget, **options)
    assert len(sizes) > 1 and max(sizes) <= budget
    assert sampled.summary != exact.summary
    assert_values(sampled.summary, exact.summary, 0.005)


@pytest.mark.parametrize("order", [[0, 1, 2, 3], [3, 0, 2, 1]])
def test_layers_that_share_a_metric_have_the_values_that_they_have_alone(order):
    ids = zipf((12, 64), 40)
    states = [contextual(ids, width) for width in (16, 16, 32, 16)]
    batches = [(ids[rows], *(z[rows] for z in states)) for rows in (slice(0, 5), slice(5, 12))]
    options = {"forward_fn": lambda _, batch: list(batch[1:]), "subspace_dim": 8, "geometry": True}
    together = analyze(nn.Identity(), batches, layers=order, **options)
    for name, values in zip(together.layer_names, together.layers, strict=True):
        assert_values(values, analyze(nn.Identity(), batches, layers=[int(name)], **options).layers[0])


@pytest.mark.parametrize("labels", [[], ["token", "bigram", "trigram", "next_token", "next_bigram", "next_trigram"]])
def test_tables_and_temporaries_together_stay_within_the_budget(labels):
    ids = zipf((64, 256), 2000)
    batches = [(ids, contextual(ids, 32))]
    probe = Probe(
        runtime_of(nn.Identity()),
        Settings(forward_fn=lambda _, batch: [batch[1]] * 2, labels=labels, subspace_dim=4, memory_budget=30_000_000),
        lambda _: [],
        None,
    )
    probe.extend(map(Batch, batches))
    measure = measurement.Measurement(probe)
    with torch.profiler.profile(profile_memory=True) as profile:
        measure()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    peak = max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))
    assert 10_000_000 < peak <= 30_000_000 + batches[0][1].nbytes


def test_reads_a_stream_once_and_no_further_than_asked():
    stream = (text(seed=seed) for seed in range(10))
    assert 400 <= analyze(tiny(), stream, num_tokens=400).num_positions < 416
    assert len(list(stream)) == 8


def _with_fabric(rank):
    fabric = L.Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()
    torch.manual_seed(0)
    model = fabric.setup(tiny())
    same = analyze(model, zoo.loader(), fabric=fabric)
    parts = analyze(model, fabric.setup_dataloaders(zoo.loader()), fabric=fabric)
    one_sided = analyze(model, [text()][:rank], fabric=fabric)
    alone = analyze(model, zoo.loader()) if rank == 0 else None
    return same, parts, one_sided, alone


def test_processes_share_one_analysis_through_fabric():
    first, second = on_ranks(_with_fabric)
    assert first[:3] == second[:3]
    same, parts, one_sided, alone = first
    assert_values(same.summary, alone.summary)
    assert_values(one_sided.summary, alone.summary)
    assert_values(parts.summary, {key: value for key, value in alone.summary.items() if "plugin" in key})


def test_another_default_device_changes_nothing():
    model, batches = zoo.NanoGPT(), [text()]
    options = {"labels": ["token", {"side": lambda _: [0, 1] * 12}], "geometry": True}
    wanted = analyze(model, batches, **options)
    with torch.device("meta"):
        assert analyze(model, batches, **options) == wanted
