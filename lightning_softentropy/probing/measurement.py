"""Measure a model on a probe, as often as needed."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..functional.estimator import Estimator
from ..functional.geometry import geometry
from ..functional.numerics import to_device
from ..functional.plan import ALL_POSITIONS, Plan, Route
from ..functional.points import Stream, derive_seed, sample_points, unit
from ..functional.tables import Rows, label_variation, measures
from .host import OutOfStep, out_of_memory
from .isolation import private_randomness
from .probe import Piece, Probe
from .report import Report, in_summary, summarise
from .runner import Runner
from .state import LayerState, View

_FEWEST_ROWS = 1000  # for each label set; with fewer, the layers are measured in several passes


class Measurement:
    """Holds what does not change between measurements: the probe, the plan of its labels, and the points."""

    def __init__(self, runner: Runner, batches: list[Any]) -> None:
        self.runner = runner
        self.host = runner.host
        self.settings = settings = runner.settings
        self.views = [
            [self._view(prefix, estimator, layer.name, width) for prefix, estimator in settings.views().items()]
            for layer, width in zip(runner.layers, runner.widths, strict=True)
        ]
        with private_randomness(self.host.device, settings.seed), torch.device("cpu"):
            self.probe = Probe(batches, runner.reader)
            labels, sequences, self._classes = self.probe.labels()
            row_bytes = [sum(view.row_bytes for view in views) for views in self.views]
            fixed = [8 * width * (width + 1) * settings.geometry for width in runner.widths]
            budget = settings.memory_budget
            in_one_pass = (budget - min(sum(fixed), budget // 2)) // sum(row_bytes)
            one_layer = (budget - max(fixed)) // max(row_bytes)
            max_rows = min(max(in_one_pass, _FEWEST_ROWS * len(labels)), one_layer) - 1 - 2 * len(labels)
            self.plan = Plan(
                labels,
                self.probe.num_positions,
                seed=settings.seed,
                min_count=settings.min_count,
                max_rows=max(max_rows, 0),
                sequences=sequences,
            )
        self._passes = _pack(
            [self.plan.num_rows * row + more for row, more in zip(row_bytes, fixed, strict=True)], budget
        )
        self._examples = {name: labels[name][self.plan.blocks[i].examples] for name, i in self.plan.sets.items()}
        for name, index in self.plan.sets.items():
            if not self.plan.blocks[index].num_positions:
                raise ValueError(
                    f"The label set {name!r} labels no position of the probe: its labels are all -100, or the "
                    "sequences are shorter than the longest n-gram. Give other data, or leave the set out."
                )
        sharers = self.host.world_size if self.host.shares_work else 1
        self._piece_size = min(16384, math.ceil(self.probe.num_positions / sharers))

    def _view(self, prefix: str, estimator: Estimator, layer: str, width: int) -> View:
        if estimator.points is not None:
            return View(prefix, unit(estimator.points.detach().cpu().double()).float(), 1)
        draws = 1 if prefix else self.settings.num_draws
        seeds = [derive_seed(estimator.seed, Stream.MEASURE, prefix, layer, draw) for draw in range(draws)]
        points = [
            sample_points(width, estimator.num_points, subspace_dim=estimator.subspace_dim, seed=s) for s in seeds
        ]
        return View(prefix, torch.cat(points, -1), draws)

    def __call__(self, progress: Callable[[float], Any] | None = None, by_label: bool = False) -> Report:
        """Measure the model as it is now. Call it on every rank; ``progress`` is told each share of the work done."""
        results: dict[str, list[dict[str, Tensor]]] = {view.prefix: [] for view in self.views[0]}
        extras: list[dict[str, float]] = []
        spreads: list[float] = []
        variations: dict[str, list[Tensor]] = {name: [] for name in self.plan.sets if by_label}

        def reduce(states: dict[int, LayerState]) -> None:
            rows = [state.compute() for state in states.values()]
            for index, view_results in enumerate(results.values()):
                # One call serves all layers, side by side as if they were slices.
                parts = [layer[index] for layer in rows]
                values = measures(self.plan, Rows(*(torch.cat(columns, 1) for columns in zip(*parts, strict=True))))
                stacked = torch.stack(list(values.values())).cpu().split([part.count.shape[1] for part in parts], 1)
                view_results += [dict(zip(values, layer, strict=True)) for layer in stacked]
            for state, (layer_view, *_) in zip(states.values(), rows, strict=True):
                spreads.append(float(layer_view.gap[ALL_POSITIONS].mean()))
                total = getattr(state, "moments", None)
                extras.append({} if total is None else geometry(total, self.probe.num_positions))
                for name, layers in variations.items():
                    layers.append(label_variation(self.plan, layer_view, name).cpu())

        for slots in self._passes:
            states: dict[int, LayerState] = {}
            self.host.together(partial(self._fill, states, slots, progress))
            for state in states.values():
                for tensor in state.metric_state.values():
                    self.host.add_up(tensor)  # type: ignore[arg-type]
            self.host.together(partial(reduce, states))
        names = [layer.name for layer in self.runner.layers]
        report = summarise(names, results, extras, self.probe.num_positions, spreads)
        for name, layers in variations.items():
            count, adjusted, plugin = torch.stack(layers)[in_summary(names)].mean(0)
            report.label_values[name] = {
                "label": self._label_names(name),
                "count": count.nan_to_num().round().long().tolist(),
                "variation": adjusted.tolist(),
                "plugin/variation": plugin.tolist(),
            }
        return report

    def _label_names(self, name: str) -> list[Any]:
        """Return a set's kept labels as the user knows them, with n-grams in reading order."""
        rows = self._examples[name]
        if name in self._classes:
            return [self._classes[name][index] for index in rows[:, 0].tolist()]
        if name in self.settings.ngram_names():
            backwards = self.settings.context == "left" and not name.startswith("next_")
            return (rows.flip(1) if backwards else rows).tolist()
        return rows.squeeze(1).tolist()

    def _fill(self, states: dict[int, LayerState], slots: list[int], progress: Callable[[float], Any] | None) -> None:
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
                    states[slot] = LayerState(
                        self.plan, self.views[slot], settings.scale, settings.geometry, host.device
                    )
            except Exception as error:
                failures.append(error)
            # The ranks of a sharded model must make the same forward passes, whatever happens to their measuring.
            rounds = math.ceil(len(pieces) / sharers) if in_step else len(mine)
            with self.runner.session():
                for turn in range(rounds):
                    if failures and not in_step:
                        break
                    counts = turn < len(mine) and not failures
                    piece = mine[turn] if turn < len(mine) else pieces[0]
                    try:
                        self._run(piece, slots, states if counts else {}, failures)
                    except Exception as error:
                        if in_step:
                            raise OutOfStep("A sharded model failed in its own forward pass.") from error
                        failures.append(error)
                    if progress:
                        progress(1 / rounds / len(self._passes))
            if not failures:
                return
            if in_step or not out_of_memory(failures[0]) or all(len(piece.text) == 1 for piece in mine):
                raise failures[0]
            failures.clear()  # their tracebacks hold the tensors
            states.clear()
            mine = [
                half for piece in mine for half in piece.split(math.ceil(len(piece.text) / 2), self.runner.reader.axis)
            ]

    def _run(self, piece: Piece, slots: list[int], states: dict[int, LayerState], failures: list[Exception]) -> None:
        device = self.host.device
        lookup: list[tuple[Route, Tensor | None]] = []

        def receive(slot: int, state: Tensor) -> None:
            if not states or failures:
                return
            try:
                if not lookup:
                    text = None if piece.text.all() else to_device(piece.text.flatten().nonzero()[:, 0], device)
                    lookup.append((self.plan.route(piece.positions, device), text))
                route, text = lookup[0]
                z = state.reshape(-1, state.shape[-1]).to(device)
                states[slot].update(z if text is None else z.index_select(0, text), route)
            except Exception as error:
                failures.append(error)

        self.runner.run(piece.feed, tuple(piece.text.shape), slots, receive)


def _pack(sizes: list[int], budget: int) -> list[list[int]]:
    """Group layers, in order, into passes whose states fit the budget."""
    if max(sizes) > budget:
        raise ValueError(
            f"memory_budget={budget} bytes cannot hold one layer's table. Raise it to {max(sizes)} or more."
        )
    passes: list[list[int]] = [[]]
    for slot, size in enumerate(sizes):
        if sum(sizes[other] for other in passes[-1]) + size > budget:
            passes.append([])
        passes[-1].append(slot)
    return passes
