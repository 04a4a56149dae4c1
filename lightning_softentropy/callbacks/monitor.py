"""The Lightning callback that shows structure emerging."""

from functools import partial
from typing import Any, Unpack

import torch

from ..functional.labels import NGRAMS
from ..probing.host import Host
from ..probing.options import ForwardFn, Labels, Layers, MeasureOptions, Settings
from ..probing.probe import empty_probe
from ..probing.report import Report
from ..reporting.loggers import Sink
from .base import Callback
from .tracker import Tracker


class StructureMonitor(Callback):
    """Logs how the structure of a model's layers changes in training, with no change to the LightningModule.

    It measures a fixed probe in eval mode: at step 0, at powers of two below the interval, at every interval, at the
    end, and in ``trainer.validate``. Training is bit for bit what it would be without it.

    Args:
        probe: Any iterable of batches. Default: the validation data, or else the first training batches as they pass.
        labels: See :class:`~lightning_softentropy.probing.options.Settings`, as for ``layers``, ``forward_fn`` and
            ``options``.
        num_tokens: Positions of text in the probe.
        every_n_train_steps: The interval, in optimiser steps.
        prefix: The group of the logged values. Two monitors need different ones.
    """

    def __init__(
        self,
        probe: Any = None,
        *,
        labels: Labels = NGRAMS,
        num_tokens: int = 16384,
        every_n_train_steps: int = 500,
        layers: Layers | None = None,
        forward_fn: ForwardFn | None = None,
        prefix: str = "structure",
        **options: Unpack[MeasureOptions],
    ) -> None:
        settings = Settings(labels=labels, layers=layers, forward_fn=forward_fn, **options)
        self.tracker = Tracker(settings, probe, num_tokens, every_n_train_steps, prefix)
        self._validation: Tracker | None = None  # for trainer.validate, which leaves the run's probe and history alone
        self._watchers: list[Any] = []
        self._trainer_id: int | None = None  # of the last fit

    @property
    def first(self) -> Report | None:
        """The first measurement since the run began or resumed."""
        return self.tracker.first

    @property
    def last(self) -> Report | None:
        """The latest measurement."""
        return (self._validation or self.tracker).last

    @property
    def state_key(self) -> str:
        return f"StructureMonitor[{self.tracker.prefix}]"

    def state_dict(self) -> dict[str, Any]:
        """Return the probe and the pictures' history."""
        return {**super().state_dict(), "tracker": self.tracker.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Continue a checkpoint's curves."""
        super().load_state_dict(state_dict)
        self.tracker.load_state_dict(state_dict["tracker"])

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        prefix = self.tracker.prefix
        groups = tuple(f"{prefix}{group}/" for group in ("", "_plugin", "_subspace", "_stderr"))
        self._watchers = [c for c in trainer.callbacks if str(getattr(c, "monitor", "")).startswith(groups)]
        self._validation = None
        self._trainer_id = id(trainer)
        self._start(self.tracker, trainer)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        collecting = self.tracker.keeper.collecting
        self.tracker.before_batch(batch, self._step)
        if collecting:
            _publish(self.tracker, trainer)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self._count(trainer):
            intervals = [getattr(watcher, "_every_n_train_steps", 0) for watcher in self._watchers]
            watched = any(n and trainer.global_step % n == 0 for n in intervals)
            if watched or self.tracker.due(self._step):
                self._measure(trainer, force=watched)

    # ModelCheckpoint and EarlyStopping judge the weights at these two moments, so they need values of those weights.
    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._measure_for_watchers(trainer, epoch_end=True)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if trainer.state.fn == "validate":
            self._validation = self.tracker.fork(same_loggers=self._trainer_id == id(trainer))
            self._start(self._validation, trainer)
        elif self.tracker.running:
            self._measure_for_watchers(trainer, epoch_end=False)

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._validation is not None and self._validation.keeper.collecting:
            self._validation.offer(batch)

    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if (tracker := self._validation) is not None and tracker.running:
            tracker.measure(self._step, force=True)
            if tracker.keeper.collecting:
                raise empty_probe()
            _publish(tracker, trainer)
            tracker.stop()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._measure(trainer, force=True)
        self._stop()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._stop()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._stop()
        self.tracker.load_state_dict(None)  # a checkpoint that was only validated is not the next fit's

    def _start(self, tracker: Tracker, trainer: Any) -> None:
        strategy = trainer.strategy
        host = Host.of(
            trainer.lightning_module,
            strategy.root_device,
            trainer.global_rank,
            trainer.world_size,
            trainer.precision_plugin.forward_context,
            strategy.model,
            strategy,
        )
        step = self._start_counting(trainer)
        sinks = [Sink.of_logger(logger) for logger in trainer.loggers] if trainer.is_global_zero else []
        tracker.start(host, step, sinks, partial(_validation_data, trainer), partial(_prepare, trainer))
        _publish(tracker, trainer)

    def _measure(self, trainer: Any, force: bool) -> None:
        self.tracker.measure(self._step, force)
        _publish(self.tracker, trainer)

    def _measure_for_watchers(self, trainer: Any, epoch_end: bool) -> None:
        if self._watchers:
            self._measure(trainer, force=True)
        for watcher in self._watchers if self.tracker.history.steps[-1:] != [self._step] else ():
            # After a skipped measurement EarlyStopping sees the last value again, which must not use up its patience.
            if getattr(watcher, "_check_on_train_epoch_end", None) == epoch_end:
                watcher.wait_count -= 1

    def _stop(self) -> None:
        self._watchers = []
        for tracker in filter(None, (self.tracker, self._validation)):
            tracker.stop()


def _publish(tracker: Tracker, trainer: Any) -> None:
    """Let other callbacks monitor the values, on every rank."""
    values = torch.tensor(list(tracker.values.values()), dtype=torch.float32, device=trainer.strategy.root_device)
    trainer.callback_metrics.update(zip(tracker.values, values, strict=True))


def _validation_data(trainer: Any) -> Any:
    if trainer.val_dataloaders is not None:
        return trainer.val_dataloaders
    # Lightning asks for the loaders only when the first validation is near, and has no public way to ask sooner.
    return trainer.fit_loop.epoch_loop.val_loop._data_source.dataloader() if trainer.enable_validation else None


def _prepare(trainer: Any, batch: Any) -> Any:
    """Do what Lightning does to a batch before a validation step, so that no training augmentation applies."""
    module = trainer.lightning_module
    before = trainer.state.stage, module.training
    trainer.validating, module.training = True, False
    try:
        batch = module._on_before_batch_transfer(trainer.precision_plugin.convert_input(batch))
        return trainer.strategy.batch_to_device(batch)
    finally:
        trainer.state.stage, module.training = before
