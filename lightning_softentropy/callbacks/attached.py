"""The monitor and the regulariser in a hand-written loop, driven by hooks on its model and its optimiser."""

import os
from functools import partial
from typing import Any

import torch
from torch import nn

from ..capture.batches import Batch, Origin
from ..capture.hooks import Hooks
from ..capture.internals import fabric_parts
from ..capture.isolation import ours
from ..capture.models import find_model
from ..capture.ranks import Ranks
from ..capture.runtime import Step
from ..capture.sharding import is_wrapper
from ..reporting.dashboard import Dashboard
from ..reporting.loggers import Sink
from ..tracking.loop import Loop
from ..tracking.tracker import Tracker
from .own_loop import (
    RollCall,
    Steps,
    adopt_autocast,
    as_batch,
    autocast_now,
    by_name,
    cloned,
    entrances,
    loop_runtime,
    replay,
)
from .penalty import Penalty

_MOST_CALLS = 256  # that are kept from one optimiser step


class AttachedMonitor:
    """Records the model's first calls, and measures around the optimiser's step.

    FSDP1 and DeepSpeed allow no forward pass there, so under them it measures before the next call instead.
    """

    def __init__(self, tracker: Tracker, model: nn.Module, optimizer: Any, where: Any) -> None:
        self.tracker = tracker
        self.model = model
        self.runtime = loop_runtime(model)
        self.where = _checked(where)
        self._at_calls = is_wrapper((fabric_parts(model) or [model])[0])
        settings = tracker.settings
        self._entrances = entrances(model, find_model(self.runtime.root, settings.submodule, settings.decoder))
        self.steps = Steps(optimizer, self._before_step, self._after_step)
        self._roll_call = RollCall(tracker.prefix, self.runtime.ranks)
        self._calls: list[tuple[int, Any, torch.dtype | None]] = []  # entrance, arguments and autocast
        self._entrance: nn.Module | None = None
        self._recording = True
        self._seen: int | None = None  # the step count at the last call
        self._writer: Any = None  # one of our own
        self._hooks = [Hooks() for _ in self._entrances]
        for index, module in enumerate(self._entrances):
            self._hooks[index].before_call(module, partial(self._on_call, index))

    def _unhook(self, first: int = 0) -> None:
        for hooks in self._hooks[first:]:
            hooks.remove()

    def resume(self, step: int) -> None:
        """Go on from a checkpoint's step."""
        self.tracker.stop()
        self.steps.count, self._seen = step, None

    def _on_call(self, entrance: int, args: Any, kwargs: dict[str, Any]) -> None:
        if ours.is_running or not torch.is_grad_enabled():
            return
        if not torch.compiler.is_compiling():  # the inner entrances are not needed, and may be about to be compiled
            self._unhook(first=entrance + 1)
        if self._recording and len(self._calls) < _MOST_CALLS:  # a compiler may trace this, so it does no more
            self._calls.append((entrance, cloned((args, kwargs)), autocast_now(self.runtime.device)))
        if self._at_calls and entrance == 0:
            if self._seen is not None and self.steps.count != self._seen:
                self.steps.count = self._seen + 1  # DeepSpeed may step a part of the weights at a time
                self._measure_if_due()
            self._seen = self.steps.count
            self._take_calls()

    def _before_step(self) -> None:
        has_something_to_measure = self.tracker.running or self._calls or self.tracker.given is not None
        if not self._at_calls and has_something_to_measure:
            self._take_calls()

    def _after_step(self) -> None:
        if not self._at_calls:
            if not self.tracker.running:  # a closure calls the model during the step
                self._take_calls()
            self._measure_if_due()

    def _measure_if_due(self) -> None:
        if self.tracker.running and self.tracker.due(self.steps.count):
            self.tracker.measure(self.steps.count)

    def _take_calls(self) -> None:
        """Start if need be, and offer the calls that were recorded. The weights are still those that they saw."""
        if self.tracker.running and not self._recording:
            return
        calls, self._calls = self._calls, []
        if self._entrance is None and calls:
            first = min(calls, key=lambda call: call[0])
            self._entrance = self._entrances[first[0]]
            adopt_autocast(self.runtime, first[2])
        if not self.tracker.running:
            self.tracker.start(self._loop(), self.steps.count)
        if self.tracker.collecting and self._entrance is None:
            raise ValueError(
                f"The loop made a step without calling {type(self.model).__name__}, so there are no calls to make a "
                "probe of. Attach the module that the loop calls, before it first runs, or give the monitor a probe=."
            )
        batches = [as_batch(*call) for entrance, call, _ in calls if self._entrances[entrance] is self._entrance]
        self.tracker.before_step(batches, self.steps.count)
        self._recording = self.tracker.collecting
        if not self._recording and not self._at_calls:
            self._unhook()

    def _loop(self) -> Loop:
        rank = self.runtime.ranks.rank
        if not self._roll_call.all_are_there():
            if self.runtime.sharded:
                raise ValueError("A sharded model can only be measured by all ranks together. Attach on every rank.")
            self.runtime.ranks, rank = Ranks(), 0
        sinks = self._sinks() if rank == 0 else []
        folders = [sink.folder for sink in sinks if sink.folder is not None]
        dashboard = Dashboard(self.tracker.prefix, sinks)
        return Loop(
            self.runtime,
            dashboard,
            self._steps,
            optimizers=lambda: self.steps.optimizers,
            folders=folders,
            keeps_state=True,
        )

    def _steps(self, origin: Origin) -> list[Step]:
        """A recorded call is made again. A given probe holds batches, which are passed on as ``analyze`` does."""
        entrance = self.model if self._entrance is None else self._entrance
        return [replay(self.model, entrance, self.runtime)] if origin == "training" else []

    def _sinks(self) -> list[Sink]:
        sinks = []
        for place in self.where:
            if isinstance(place, str | os.PathLike):
                from torch.utils.tensorboard import SummaryWriter

                place = self._writer = self._writer or SummaryWriter(os.fspath(place))
            sinks.append(Sink.of_logger(place) if hasattr(place, "log_metrics") else Sink.of_writer(place))
        return sinks

    def save_probe(self) -> None:
        """Write the probe beside the logs, for a run that resumes from the state that is being saved."""
        if self.tracker.running and self.tracker.loop.folders:
            self.tracker.save_probe(self.tracker.loop.folders[0])

    def close(self) -> None:
        """Take the last measurement, and let go."""
        try:
            if self.tracker.running or self.tracker.given is not None:
                self._take_calls()
                self.tracker.finish(self.steps.count)
                self.save_probe()  # the state may yet be saved
        finally:
            self.remove()

    def remove(self) -> None:
        """Take the hooks off, and write out what the loggers hold."""
        self.tracker.stop()
        self._unhook()
        self.steps.remove()
        if self._writer is not None:
            self._writer.close()
        for place in self.where:
            for name in ("save", "flush"):
                if hasattr(place, name):
                    getattr(place, name)()


def _checked(where: Any) -> list[Any]:
    places = [] if where is None else list(where) if isinstance(where, list | tuple) else [where]
    for place in places:
        if not isinstance(place, str | os.PathLike) and not (
            hasattr(place, "log_metrics") or hasattr(place, "add_scalar")
        ):
            raise TypeError(f"where must be a folder, a SummaryWriter or loggers, got {type(place).__name__}.")
    return places


class AttachedPenalty:
    """Starts capturing at each call of the model that has gradients. The first shows it the model's layout."""

    def __init__(self, penalty: Penalty, model: nn.Module, optimizer: Any) -> None:
        self.penalty = penalty
        self.model = model
        self.steps = Steps(optimizer, before=lambda: None, after=penalty.end)
        self.has_new_pass = False
        self._hooks = {module: Hooks() for module in entrances(model, penalty.model)}
        for module, hooks in self._hooks.items():
            hooks.before_call(module, partial(self._on_call, module))

    @torch.compiler.disable
    def _on_call(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        penalty = self.penalty
        if ours.is_running:
            return
        if not torch.is_grad_enabled():
            penalty.listen(False)
            return
        call = as_batch(args, kwargs)
        is_first = penalty.listener is None
        if is_first:
            for other in self._hooks.keys() - {module}:  # the loop enters here
                self._hooks[other].remove()
            penalty.observe([replay(self.model, module, penalty.runtime)], Batch.as_seen(call, "training"))
        penalty.begin(call)
        if is_first and penalty.listener is not None:
            penalty.listener.catch_up(module, by_name(module, call))
        self.has_new_pass = True

    def remove(self) -> None:
        for hooks in self._hooks.values():
            hooks.remove()
        self.steps.remove()
