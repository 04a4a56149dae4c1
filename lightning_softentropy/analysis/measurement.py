"""Measure a model on a probe, as often as needed."""

import math
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..capture.internals import unwatched
from ..capture.isolation import private_randomness
from ..capture.runtime import OutOfStep, out_of_memory
from ..functional.numerics import start_copy_to_host, to_device, wait_for
from ..functional.tables.plan import Plan
from .labels import label, listed_labels
from .probe import Piece, Probe, empty_probe, text_fingerprint
from .report import Reading, Report, in_summary, summarise
from .stacks import Stack, read_stack, stack_layers

Progress = Callable[[float], Any] | None
_MOST_POSITIONS = 16384  # in one forward pass, padding included, if the batches can be cut


class Measurement:
    """Holds what does not change between measurements: the probe, and the Metrics of its layers."""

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
            labels = label(self.whole, settings)
        plan = Plan(
            labels.rows,
            probe.num_positions,
            counted=labels.counted,
            sequences=labels.sequences,
            seed=settings.seed,
            min_count=settings.min_count,
        )
        _check_sets(plan)
        self.thin_sets = [name for name, index in plan.sets.items() if plan.blocks[index].evidence.is_too_little]
        self.passes = stack_layers(self.layers, plan, settings, sync=self._sharers > 1)
        for stacks in self.passes:
            for stack in stacks:
                stack.metric.to(self.runtime.device)
        self._listed = listed_labels(self.passes[0][0].metric.plan, labels, settings)
        self.most_rows = probe.num_positions  # that fitted in this rank's memory at once
        self.pieces = self.whole if self.in_step else self._in_pieces()

    @property
    def in_step(self) -> bool:
        """Whether each forward pass involves the other ranks, so that none may fail or repeat one by itself."""
        return self.runtime.ranks.size > 1 and (self.runtime.sharded or self.runtime.has_collectives)

    @property
    def _sharers(self) -> int:
        return self.runtime.ranks.size if self.runtime.ranks.share_work else 1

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
        computed: list[tuple[Stack, Tensor, Tensor]] = []
        for stacks in self.passes:
            try:
                self.runtime.ranks.together(partial(self._fill, stacks, progress))
                for stack in stacks:
                    entropies, moments = stack.metric.compute()
                    computed.append((stack, start_copy_to_host(entropies), start_copy_to_host(moments)))
            finally:
                _reset(stacks)
        wait_for(self.runtime.device)
        readings: list[dict[str, Reading]] = [{} for _ in self.layers]
        for stack, entropies, moments in computed:
            for slot, reading in zip(stack.slots, read_stack(stack, entropies, moments), strict=True):
                readings[slot][stack.prefix] = reading
        return self._report(readings)

    def _report(self, readings: list[dict[str, Reading]]) -> Report:
        names = [layer.name for layer in self.layers]
        fixed = [prefix for prefix, view in self.settings.views().items() if view.points is not None]
        report = summarise(names, readings, self.probe.num_positions, fixed)
        for name, listed in self._listed.items():
            variations = [readings[slot][""].label_variation[name] for slot in in_summary(names)]
            adjusted, plugin = torch.stack(variations).mean(0).tolist()
            report.label_values[name] = listed | {"variation": adjusted, "plugin/variation": plugin}
        return report

    def _fill(self, stacks: list[Stack], progress: Progress) -> None:
        """Update the layers' Metrics with this rank's share, in smaller pieces each time that memory runs out."""
        mine = self.pieces[self.runtime.ranks.rank % self._sharers :: self._sharers]
        idle_turns = math.ceil(len(self.pieces) / self._sharers) - len(mine)
        while True:
            try:
                return self._run_all(mine, idle_turns, stacks, progress)
            except Exception as error:
                _reset(stacks)
                if self.in_step or not out_of_memory(error):
                    raise
                failure = error.with_traceback(None)  # which holds the tensors
            with self.runtime.isolated():
                halves = [half for p in mine for half in self.probe.split(p, math.ceil(len(p.text.mask) / 2))]
            if len(halves) == len(mine):
                raise failure
            mine, idle_turns = halves, 0
            self.most_rows = max(len(piece.text.mask) for piece in mine)

    def _run_all(self, pieces: list[Piece], idle_turns: int, stacks: list[Stack], progress: Progress) -> None:
        """Every rank makes as many forward passes as the others. In an idle turn it measures nothing."""
        failures: list[Exception] = []
        turns = [*((piece, True) for piece in pieces), *[(self.pieces[0], False)] * idle_turns]
        with self.runtime.isolated():
            for piece, counts in turns:
                try:
                    self._run(piece, stacks, counts, failures)
                except Exception as error:
                    if self.in_step:
                        raise OutOfStep("The model failed in a forward pass that involves the other ranks.") from error
                    raise
                if failures and not self.in_step:
                    break
                if progress:
                    progress(1 / len(turns) / len(self.passes))
        if failures:
            raise failures.pop()

    def _run(self, piece: Piece, stacks: list[Stack], counts: bool, failures: list[Exception]) -> None:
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
                    for stack in stacks:
                        if slot in stack.slots:
                            stack.metric.update(z, piece.start, stack.slots.index(slot))
            except Exception as error:
                failures.append(error)

        slots = sorted({slot for stack in stacks for slot in stack.slots})
        self.probe.runner.run(piece.batch, piece.number, piece.text, slots, receive)


def _reset(stacks: list[Stack]) -> None:
    for stack in stacks:
        stack.metric.reset()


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
