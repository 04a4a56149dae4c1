"""Measure a model on a probe, as often as needed."""

import math
import warnings
from collections.abc import Callable
from functools import cache, partial
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..functional.estimator import Estimator
from ..functional.geometry import geometry
from ..functional.numerics import to_device
from ..functional.plan import ALL_POSITIONS, Plan
from ..functional.points import Stream, derive_seed, sample_points, unit
from ..functional.tables import Rows, label_variation, measures
from .budget import fit
from .host import OutOfStep, out_of_memory
from .isolation import private_randomness
from .probe import Piece, Probe
from .report import Report, in_summary, summarise
from .runner import Runner
from .state import LayerState, View

Progress = Callable[[float], Any] | None


class _Result(NamedTuple):
    """What is left of a layer once its tables are reduced."""

    views: dict[str, dict[str, Tensor]]
    geometry: dict[str, float]
    spread: float
    variations: dict[str, Tensor]


class Measurement:
    """Holds what does not change between measurements: the probe, the plans of its labels, and the points."""

    def __init__(self, runner: Runner, batches: list[Any]) -> None:
        self.runner = runner
        self.host = runner.host
        self.settings = settings = runner.settings
        self.views = [
            [self._view(prefix, estimator, layer.name, width) for prefix, estimator in settings.views().items()]
            for layer, width in zip(runner.layers, runner.widths, strict=True)
        ]
        with private_randomness(self.host.device, settings.seed):
            self.probe = Probe(batches, runner.reader)
            labels, sequences, self._classes = self.probe.labels()
        count = self.probe.num_positions
        plan = Plan(labels, count, seed=settings.seed, min_count=settings.min_count, sequences=sequences)
        for name, index in plan.sets.items():
            if len((block := plan.blocks[index]).counts) == 1 and block.counts[0] == block.num_positions:
                warnings.warn(
                    f"The label set {name!r} has one value in the whole probe, so it explains nothing.", stacklevel=2
                )
            if not block.num_positions:
                raise ValueError(
                    f"The label set {name!r} labels no position of the probe: its labels are all -100, or the "
                    "sequences are too short for the n-grams of all sets together. Give longer ones, or leave sets out."
                )
        row_bytes = [sum(view.row_bytes for view in views) for views in self.views]
        fixed_bytes = [8 * width * (width + 1) * settings.geometry for width in runner.widths]
        self.plans, self._passes = fit(plan, row_bytes, fixed_bytes, settings.memory_budget)
        blocks = {name: self.plans[0].blocks[index] for name, index in plan.sets.items()}
        self._certain = {name: labels[name][block.examples[block.weights == 1]] for name, block in blocks.items()}
        self._piece_size = min(16384, math.ceil(count / (self.host.world_size if self.host.shares_work else 1)))

    def _view(self, prefix: str, estimator: Estimator, layer: str, width: int) -> View:
        if estimator.points is not None:
            return View(prefix, unit(estimator.points.detach().cpu().float()), 1)
        draws = 1 if prefix else self.settings.num_draws
        seeds = [derive_seed(estimator.seed, Stream.MEASURE, prefix, layer, draw) for draw in range(draws)]
        points = [
            sample_points(width, estimator.num_points, subspace_dim=estimator.subspace_dim, seed=s) for s in seeds
        ]
        return View(prefix, torch.cat(points, -1), draws)

    def __call__(self, progress: Progress = None, by_label: bool = False) -> Report:
        """Measure the model as it is now. Call it on every rank; ``progress`` is told each share of the work done."""
        results: list[_Result] = []
        for slots in self._passes:
            states: dict[int, LayerState] = {}
            self.host.together(partial(self._fill, states, slots, progress))
            for slot in slots:
                states[slot].add_up(self.host)
            results += self.host.together(partial(self._reduce, states, by_label))
        names = [layer.name for layer in self.runner.layers]
        views, extras, spreads, variations = zip(*results, strict=True)
        report = summarise(names, views, extras, self.probe.num_positions, list(spreads))
        for name in variations[0]:
            count, adjusted, plugin = torch.stack([variations[slot][name] for slot in in_summary(names)]).mean(0)
            report.label_values[name] = {
                "label": self._label_names(name),
                "count": count.round().long().tolist(),
                "variation": adjusted.tolist(),
                "plugin/variation": plugin.tolist(),
            }
        return report

    def _reduce(self, states: dict[int, LayerState], by_label: bool) -> list[_Result]:
        results = []
        for plan, group in groupby(list(states), self.plans.__getitem__):
            slots, rows, extras = list(group), [], []
            for slot in slots:
                state = states.pop(slot)
                rows.append(state.compute())
                extras.append(geometry(state.moments, self.probe.num_positions) if self.settings.geometry else {})
            # Layers and views with one plan take one call, side by side as if they were slices.
            parts = [part for layer in rows for part in layer]
            values = measures(plan, Rows(*(torch.cat(columns, 1) for columns in zip(*parts, strict=True))))
            columns = iter(torch.stack(list(values.values())).cpu().split([part.gap.shape[1] for part in parts], 1))
            for slot, (layer_view, *_), extra in zip(slots, rows, extras, strict=True):
                views = {view.prefix: dict(zip(values, next(columns), strict=True)) for view in self.views[0]}
                variations = {name: label_variation(plan, layer_view, name) for name in plan.sets if by_label}
                spread = float(layer_view.gap[ALL_POSITIONS].mean()) / self._widest_spread(self.views[slot][0])
                results.append(_Result(views, extra, spread, variations))
        return results

    def _widest_spread(self, view: View) -> float:
        """Return roughly the spread of isotropic vectors, which a low scale or a wide layer makes small."""
        if self.settings.scale == "calibrated":
            return 1.0
        return min(self.settings.scale**2 / (2 * view.points.shape[1] * math.log(view.shape[1])), 1.0)

    def _label_names(self, name: str) -> list[Any]:
        """Return the labels that every layer keeps, as the user knows them, with n-grams in reading order."""
        rows = self._certain[name]
        if name in self._classes:
            return [self._classes[name][index] for index in rows[:, 0].tolist()]
        if name in self.settings.ngram_names():
            backwards = self.settings.context == "left" and not name.startswith("next_")
            return (rows.flip(1) if backwards else rows).tolist()
        return rows.squeeze(1).tolist()

    def _fill(self, states: dict[int, LayerState], slots: list[int], progress: Progress) -> None:
        """Reduce this rank's share of the probe into new states, in smaller pieces each time that memory runs out."""
        host, settings = self.host, self.settings
        rank, sharers = (host.rank, host.world_size) if host.shares_work else (0, 1)
        pieces = list(self.probe.pieces(self._piece_size))
        mine = pieces[rank::sharers]
        in_step = self.runner.sharded and host.world_size > 1
        while True:
            failures: list[Exception] = []
            try:
                for slot in slots:
                    states[slot] = LayerState(self.plans[slot], self.views[slot], settings, host.device)
            except Exception as error:
                failures.append(error)
            # The ranks of a sharded model must make the same forward passes, whatever happens to their measuring.
            rounds = math.ceil(len(pieces) / sharers) if in_step else len(mine)
            with self.runner.session():
                for turn in range(rounds):
                    if failures and not in_step:
                        break
                    piece, into = (mine[turn], states) if turn < len(mine) else (pieces[0], {})
                    try:
                        self._run(piece, into, slots, failures)
                    except Exception as error:
                        if in_step:
                            raise OutOfStep("A sharded model failed in its own forward pass.") from error
                        failures.append(error)
                    if progress:
                        progress(1 / rounds / len(self._passes))
            if not failures:
                return
            if in_step or not out_of_memory(failures[0]) or all(len(piece.text) == 1 for piece in mine):
                states.clear()
                raise failures.pop(0)
            failures.clear()  # their tracebacks hold the tensors
            states.clear()
            axis = self.runner.reader.axis
            mine = [half for piece in mine for half in piece.split(math.ceil(len(piece.text) / 2), axis)]

    def _run(self, piece: Piece, states: dict[int, LayerState], slots: list[int], failures: list[Exception]) -> None:
        device = self.host.device
        route = cache(lambda plan: plan.route(piece.positions, device))
        text = cache(lambda: to_device(piece.text.flatten().nonzero()[:, 0], device))

        def receive(slot: int, state: Tensor) -> None:
            if states and not failures:
                try:
                    z = state.reshape(-1, state.shape[-1]).to(device)
                    states[slot].update(z if piece.text.all() else z.index_select(0, text()), route(self.plans[slot]))
                except Exception as error:
                    failures.append(error)

        self.runner.run(piece.feed, tuple(piece.text.shape), slots, receive)
