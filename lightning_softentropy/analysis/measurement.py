"""Measure a model on a probe, as often as needed."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..capture.internals import unwatched
from ..capture.isolation import private_randomness
from ..capture.layout import Layer
from ..capture.runtime import OutOfStep, out_of_memory
from ..functional.estimator import Estimator
from ..functional.numerics import on_cpu, to_device
from ..functional.points import Stream, derive_seed, sample_points
from ..functional.tables.plan import Plan
from ..metrics.fixed import FixedTextStructure
from .budget import fit
from .labels import label
from .probe import Piece, Probe, empty_probe, text_fingerprint
from .report import Report, in_summary, summarise

Progress = Callable[[float], Any] | None
_MOST_POSITIONS = 16384  # in one forward pass, padding included, if the batches can be cut


class Measurement:
    """Holds what does not change between measurements: the probe, and a Metric for each layer and view."""

    def __init__(self, probe: Probe) -> None:
        if not probe.pieces:
            raise empty_probe()
        self.probe = probe
        self.runtime = probe.runtime
        self.settings = settings = probe.settings
        self.layers = probe.runner.layout.layers
        self.whole = probe.unmasked()
        self.is_masked = self.whole is not probe.pieces
        self.fingerprint = text_fingerprint(self.whole)
        with private_randomness(self.runtime.device, settings.seed):
            self.labels = label(self.whole, settings)
        options = {"seed": settings.seed, "min_count": settings.min_count}
        plan = Plan(
            self.labels.rows,
            probe.num_positions,
            counted=self.labels.counted,
            sequences=self.labels.sequences,
            **options,
        )
        _check_sets(plan)
        self.thin_sets = [name for name, index in plan.sets.items() if plan.blocks[index].evidence.is_too_little]

        points = [
            {prefix: self._points(prefix, view, layer) for prefix, view in settings.views().items()}
            for layer in self.layers
        ]
        row_bytes = [sum(map(_row_bytes, views.values())) for views in points]
        fixed_bytes = [8 * layer.width * (layer.width + 1) * settings.geometry for layer in self.layers]
        plans, self._passes = fit(plan, row_bytes, fixed_bytes, settings.memory_budget)
        self.metrics = [
            {prefix: self._metric(layer, own, prefix, sets) for prefix, sets in views.items()}
            for layer, own, views in zip(self.layers, plans, points, strict=True)
        ]
        self.most_rows = probe.num_positions  # that fitted in this rank's memory at once
        self._names = {name: self._label_names(name) for name in self.labels.rows}
        self.pieces = self.whole if self.in_step else self._in_pieces()

    @property
    def in_step(self) -> bool:
        """Whether each forward pass involves the other ranks, so that none may fail or repeat one by itself."""
        return self.runtime.ranks.size > 1 and (self.runtime.sharded or self.runtime.has_collectives)

    @property
    def _sharers(self) -> int:
        return self.runtime.ranks.size if self.runtime.ranks.share_work else 1

    def _points(self, prefix: str, view: Estimator, layer: Layer) -> list[Tensor]:
        if view.points is not None:
            return [view.points]
        draws = 1 if prefix else self.settings.num_draws
        seeds = [derive_seed(view.seed, Stream.MEASURE, prefix, layer.name, draw) for draw in range(draws)]
        return [sample_points(layer.width, view.num_points, subspace_dim=view.subspace_dim, seed=s) for s in seeds]

    @on_cpu()
    def _metric(self, layer: Layer, plan: Plan, prefix: str, points: list[Tensor]) -> FixedTextStructure:
        geometry = self.settings.geometry and not prefix
        options: dict[str, Any] = {"scale": self.settings.scale, "average": False, "sync_on_compute": self._sharers > 1}
        return FixedTextStructure(layer.width, plan, points=points, geometry=geometry, **options).to(
            self.runtime.device
        )

    def _in_pieces(self) -> list[Piece]:
        most = min(_MOST_POSITIONS, math.ceil(self.probe.num_positions / self._sharers))
        with self.runtime.isolated():
            parts = [self.probe.split(piece, max(most // piece.text.mask.shape[1], 1)) for piece in self.whole]
        return [part for pieces in parts for part in pieces]

    def __call__(self, progress: Progress = None) -> Report:
        """Measure the model as it is now. Call it on every rank; ``progress`` is told each share of the work done."""
        try:
            return self._measure(progress)
        except Exception as error:
            if out_of_memory(error) or [id(piece) for piece in self.pieces] == [id(piece) for piece in self.whole]:
                raise
        self.pieces = self.whole  # a model that carries a state from batch to batch may need them at their full size
        return self._measure(progress)

    def _measure(self, progress: Progress) -> Report:
        ranks = self.runtime.ranks
        values: list[dict[str, dict[str, Tensor]]] = []
        variations: list[dict[str, Tensor]] = []
        try:
            for slots in self._passes:
                ranks.together(lambda slots=slots: self._fill(slots, progress))  # type: ignore[misc]
                for slot in slots:
                    views = self.metrics[slot]
                    values.append({prefix: metric.compute() for prefix, metric in views.items()})
                    variations.append({name: views[""].label_variation(name) for name in self.labels.rows})
                    self._reset([slot])
        finally:
            self._reset(list(range(len(self.layers))))
        names = [layer.name for layer in self.layers]
        fixed = [prefix for prefix, view in self.settings.views().items() if view.points is not None]
        report = summarise(names, values, self.probe.num_positions, fixed)
        for name in variations[0]:
            count, adjusted, plugin = torch.stack([variations[slot][name] for slot in in_summary(names)]).mean(0)
            report.label_values[name] = {
                "label": self._names[name],
                "count": count.round().long().tolist(),
                "variation": adjusted.tolist(),
                "plugin/variation": plugin.tolist(),
            }
        return report

    def _reset(self, slots: list[int]) -> None:
        for slot in slots:
            for metric in self.metrics[slot].values():
                metric.reset()

    def _label_names(self, name: str) -> list[Any]:
        """Return the labels that every layer keeps, as the user knows them, with n-grams in reading order."""
        plan = self.metrics[0][""].plan
        block = plan.blocks[plan.sets[name]]
        rows = self.labels.rows[name][block.examples[block.weights == 1]]
        if name in self.labels.classes:
            return [self.labels.classes[name][index] for index in rows[:, 0].tolist()]
        if name in self.settings.ngram_names():
            backwards = self.settings.context == "left" and not name.startswith("next_")
            return (rows.flip(1) if backwards else rows).tolist()
        return rows.squeeze(1).tolist()

    def _fill(self, slots: list[int], progress: Progress) -> None:
        """Update the layers' Metrics with this rank's share, in smaller pieces each time that memory runs out."""
        mine = self.pieces[self.runtime.ranks.rank % self._sharers :: self._sharers]
        idle_turns = math.ceil(len(self.pieces) / self._sharers) - len(mine)
        while True:
            try:
                return self._run_all(mine, idle_turns, slots, progress)
            except Exception as error:
                self._reset(slots)
                if self.in_step or not out_of_memory(error):
                    raise
                failure = error.with_traceback(None)  # which holds the tensors
            with self.runtime.isolated():
                halves = [half for p in mine for half in self.probe.split(p, math.ceil(len(p.text.mask) / 2))]
            if len(halves) == len(mine):
                raise failure
            mine, idle_turns = halves, 0
            self.most_rows = max(len(piece.text.mask) for piece in mine)

    def _run_all(self, pieces: list[Piece], idle_turns: int, slots: list[int], progress: Progress) -> None:
        """Every rank makes as many forward passes as the others. In an idle turn it measures nothing."""
        failures: list[Exception] = []
        turns = [*((piece, True) for piece in pieces), *[(self.pieces[0], False)] * idle_turns]
        with self.runtime.isolated():
            for piece, counts in turns:
                try:
                    self._run(piece, slots, counts, failures)
                except Exception as error:
                    if self.in_step:
                        raise OutOfStep("The model failed in a forward pass that involves the other ranks.") from error
                    raise
                if failures and not self.in_step:
                    break
                if progress:
                    progress(1 / len(turns) / len(self._passes))
        if failures:
            raise failures.pop()

    def _run(self, piece: Piece, slots: list[int], counts: bool, failures: list[Exception]) -> None:
        """A failure in measuring is only noted, so that the model's forward pass goes on."""
        mask = piece.text.mask
        text = None if mask.all() else to_device(mask.flatten().nonzero()[:, 0], self.runtime.device)

        def receive(slot: int, state: Tensor) -> None:
            if not counts or failures:
                return
            try:
                with unwatched():
                    z = state.reshape(-1, state.shape[-1]).to(self.runtime.device)
                    z = z if text is None else z.index_select(0, text)
                    for metric in self.metrics[slot].values():
                        metric.update(z, piece.start)
            except Exception as error:
                failures.append(error)

        self.probe.runner.run(piece.batch, piece.number, piece.text, slots, receive)


def _row_bytes(points: list[Tensor]) -> int:
    slices, _, num_points = points[0].shape
    return 8 * len(points) * slices * (num_points + 1)


def _check_sets(plan: Plan) -> None:
    for name, index in plan.sets.items():
        block = plan.blocks[index]
        if len(block.counts) == 1 and block.counts[0] == block.num_positions:
            message = f"The label set {name!r} has one value in the whole probe, so it explains nothing."
            warnings.warn(message, stacklevel=2)
        if not block.num_positions:
            raise ValueError(
                f"The label set {name!r} labels no position of the probe: its labels are all -100, or the "
                "sequences are too short for the n-grams of all sets together. Give longer ones, or leave sets out."
            )
