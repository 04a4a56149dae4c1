"""Group a model's layers into stacks that share one Metric, and read their values."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..capture.layout import Layer
from ..functional.estimator import Estimator
from ..functional.geometry import geometry
from ..functional.numerics import on_cpu
from ..functional.points import Stream, derive_seed, sample_points
from ..functional.structure import measures_of
from ..functional.tables.adjusted import label_variation, read_gaps
from ..functional.tables.chance import REPLICATES
from ..functional.tables.plan import Plan
from ..functional.tables.rows import Rows
from ..metrics.tables import TextTables
from .budget import fit
from .options import Settings
from .report import Reading


class Stack(NamedTuple):
    """Layers of one width and one plan, in one view."""

    prefix: str  # of the view's keys
    slots: list[int]
    metric: TextTables


@on_cpu()
def stack_layers(layers: Sequence[Layer], plan: Plan, settings: Settings, sync: bool) -> list[list[Stack]]:
    """Return the stacks to fill in each pass over the text."""
    views = settings.views()
    points = [{prefix: _points(prefix, view, layer, settings) for prefix, view in views.items()} for layer in layers]
    row_numbers = [sum(len(one) * (one.shape[2] + 1) for sets in own.values() for one in sets) for own in points]
    moment_bytes = [8 * layer.width * (layer.width + 1) * settings.geometry for layer in layers]
    plans, passes, most = fit(plan, row_numbers, moment_bytes, settings.memory_budget)

    def stack(prefix: str, slots: list[int]) -> Stack:
        options: dict[str, Any] = {"scale": settings.scale, "sync_on_compute": sync, "replicates": REPLICATES}
        sets = [points[slot][prefix] for slot in slots]
        has_geometry = settings.geometry and not prefix
        width, own_plan = layers[slots[0]].width, plans[slots[0]]
        return Stack(prefix, slots, TextTables(width, own_plan, sets, geometry=has_geometry, most=most, **options))

    stacks = []
    for slots in passes:
        alike = defaultdict(list)
        for slot in slots:
            alike[layers[slot].width, plans[slot]].append(slot)
        stacks.append([stack(prefix, group) for group in alike.values() for prefix in views])
    return stacks


def _points(prefix: str, view: Estimator, layer: Layer, settings: Settings) -> list[Tensor]:
    if view.points is not None:
        return [view.points]
    draws = 1 if prefix else settings.num_draws
    seeds = [derive_seed(view.seed, Stream.MEASURE, prefix, layer.name, draw) for draw in range(draws)]
    return [sample_points(layer.width, view.num_points, subspace_dim=view.subspace_dim, seed=seed) for seed in seeds]


@on_cpu()
def read_stack(stack: Stack, entropies: Tensor, moments: Tensor) -> list[Reading]:
    """Return each layer's values, from what a stack's Metric has computed. It is small, so this is done on the host."""
    metric, plan = stack.metric, stack.metric.plan
    rows = Rows.of(entropies)
    gaps = read_gaps(plan, rows, metric.unit, metric.shape[1])
    values = measures_of(plan, rows, gaps)
    by_layer = {key: value.split(metric.slices, -1) for key, value in values.items()}
    readings = [Reading({key: parts[i] for key, parts in by_layer.items()}, {}, {}) for i in range(metric.num_layers)]
    for reading, total in zip(readings, moments, strict=False):
        reading.geometry.update(geometry(total, plan.num_positions))
    if stack.prefix:
        return readings
    for name, index in plan.sets.items():
        block = plan.blocks[index]
        both = torch.stack([label_variation(block, gaps, values[f"variation/{name}"][0]), rows.entropy[block.plugin]])
        means = both[:, block.weights == 1].unflatten(2, (metric.num_layers, metric.slices)).mean(3)
        for reading, variation in zip(readings, means.unbind(2), strict=True):
            reading.label_variation[name] = variation
    return readings
