"""The Lightning callback that shows structure emerging."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any, Unpack

from torch import Tensor

from ..analysis.options import ForwardFn, Labels, Layers, MeasureOptions, Settings
from ..analysis.probe import empty_probe
from ..analysis.report import Report
from ..capture.ranks import Ranks
from ..functional.labels import NGRAMS
from ..reporting.dashboard import Dashboard
from ..reporting.loggers import Sink, tagged
from ..tracking.findings import Finding
from ..tracking.loop import Loop
from ..tracking.tracker import Tracker
from .attached import AttachedMonitor
from .base import Callback
from .judges import averaged_weights, has_other_judges, publish, serve_judges
from .lightning_steps import prepare, probe_data, runtime_of, steps_of

if TYPE_CHECKING:
    from pandas import DataFrame


class StructureMonitor(Callback):
    """Logs how the structure of a model's layers changes in training, with no change to the LightningModule.

    It measures a fixed probe in eval mode: at step 0, at powers of two below the interval, at every interval, at the
    end, and in ``trainer.validate``. Training is bit for bit what it would be without it.

    Args:
        probe: Any iterable of batches. Default: the validation data, or else the first training batches as they pass.
        labels: What the states are compared with: names of n-gram sets or of batch keys, or
            ``{name: batch key, tuple index or function of the batch}``. Default: token, bigram and trigram.
        num_tokens: Positions of text in the probe.
        every_n_train_steps: The interval, in optimiser steps.
        layers: Indexes as in transformers' ``hidden_states``, module names, or patterns with ``*``. Default: all.
        forward_fn: ``(module, batch)``: runs the model in place of the step. It may return a list of hidden states.
        prefix: The group of the logged values. Two monitors need different ones.

    Keyword Args:
        submodule: The model to measure, in a module that holds several.
        decoder: Measure the decoder of an encoder-decoder model. Default: False.
        pad_token_id: The padding token, where neither a mask nor the model names it.
        geometry: Also give ``mean_cosine`` and ``effective_rank``. Default: False.
        subspace_dim: Also measure slices of this width, under ``subspace/`` keys.
        context: Whether an n-gram is a token with those before it (``"left"``, the default) or after it (``"right"``).
        min_count: Labels seen less often stay out of variation and regularity. Default: 1.
        memory_budget: The most bytes that a measurement's tables and temporaries may take. Default: 10**9.
        num_points: Random directions to which the states are assigned. Default: 50.
        num_draws: Sets of points that are averaged. Default: 4.
        scale: How sharp the assignment is: a number, ``"calibrated"`` or ``math.inf``. Default: calibrated for the
            plain keys, and 100 for the paper's.
        seed: Seed of the points and the shuffles. Default: 0.
        points: Your own points, as ``functional.sample_points`` gives them.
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
        self._judges = ExitStack()
        self._attached: AttachedMonitor | None = None
        self._validated = False
        self._trainer_id: int | None = None  # of the last fit

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_judges": ExitStack(), "_attached": None}  # a copy is not part of the run

    @property
    def first(self) -> Report | None:
        """The first measurement since the run began or resumed."""
        return self.tracker.first

    @property
    def last(self) -> Report | None:
        """The latest measurement."""
        return (self._validation or self.tracker).last

    @property
    def findings(self) -> list[Finding]:
        """The run's problems and milestones so far, in the order of their steps."""
        return list(self.tracker.findings)

    def history(self) -> "DataFrame":
        """Return every measurement of the run: a row for each ``step`` and ``layer``, and a column for each key."""
        return self.tracker.history.table()

    def attach(self, model: Any, optimizer: Any, where: Any = None) -> None:
        """Monitor a loop of your own, in plain torch, Fabric or accelerate. Call :meth:`close` when it ends.

        Args:
            model: The model as the loop calls it, inside any wrappers.
            optimizer: Its steps are the run's. Of several, give a list in the order in which they step.
            where: A folder for TensorBoard, a SummaryWriter, or Lightning's or Fabric's loggers.
        """
        if self._attached is not None:
            self._attached.remove()
        self._attached = AttachedMonitor(self.tracker, model, optimizer, where)
        if self.tracker.is_restored:
            self._attached.resume(self._step)

    def close(self) -> None:
        """End what :meth:`attach` began, with the last measurement and pictures. Call it on every rank."""
        attached, self._attached = self._attached, None
        if attached is not None:
            attached.close()
            self._step = self._global_step = attached.steps.count

    @property
    def state_key(self) -> str:
        return f"StructureMonitor[{self.tracker.prefix}]"

    def state_dict(self) -> dict[str, Any]:
        """Return the run's history and its probe's fingerprint."""
        if self._attached is not None:
            self._step = self._global_step = self._attached.steps.count
            self._attached.save_probe()
        return {**super().state_dict(), "tracker": self.tracker.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Continue a checkpoint's curves."""
        super().load_state_dict(state_dict)
        self.tracker.load_state_dict(state_dict["tracker"])
        if self._attached is not None:
            self._attached.resume(self._step)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.is_global_zero:
            self.tracker.save_probe(_folders(trainer)[0])
            if self.state_key in checkpoint.get("callbacks", {}):
                checkpoint["callbacks"][self.state_key] = self.state_dict()

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._validated = False

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._validation = None
        self._trainer_id = id(trainer)
        self._judges = serve_judges(trainer, self.tracker.prefix, self._refresh)
        self.tracker.start(self._loop(trainer), self._start_counting(trainer))
        self._publish(trainer, self.tracker.last)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        was_collecting = self.tracker.collecting
        self.tracker.before_step([batch], self._step)
        if was_collecting:
            self._publish(trainer, self.tracker.last)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        loss = outputs.get("loss") if isinstance(outputs, dict) else None
        if isinstance(loss, Tensor):  # Lightning has divided it
            self.tracker.note_loss(loss.detach() * trainer.accumulate_grad_batches)
        if self._count(trainer) and self.tracker.due(self._step):
            self._publish(trainer, self.tracker.measure(self._step))

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        # The last point is taken here if it can be, since WeightAveraging replaces the weights when training ends.
        is_last = trainer.global_step == trainer.max_steps or trainer.current_epoch + 1 == trainer.max_epochs
        if is_last or trainer.should_stop or has_other_judges(trainer, self.tracker.prefix):
            self._publish(trainer, self.tracker.measure(self._step, force=True))

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if trainer.state.fn == "validate":
            self._start_validation(trainer)
        elif self.tracker.running and has_other_judges(trainer, self.tracker.prefix):
            self._publish(trainer, self.tracker.measure(self._step, force=True))

    def _start_validation(self, trainer: Any) -> None:
        self._validated = True
        self._validation = self.tracker.fork(same_loggers=self._trainer_id == id(trainer))
        loop = self._loop(trainer, pictures=self._trainer_id != id(trainer))
        if not all(loop.runtime.ranks.gather(True)):  # see teardown
            loop.runtime = replace(loop.runtime, ranks=Ranks())
        self._validation.start(loop, self._start_counting(trainer))

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._validation is not None and trainer.state.fn == "validate":
            self._validation.hold(batch, "validation", dataloader_idx if len(trainer.num_val_batches) > 1 else None)

    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if (tracker := self._validation) is not None and tracker.running:
            self._publish(trainer, tracker.measure(self._step, force=True))
            if tracker.collecting:
                raise empty_probe()
            tracker.stop()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._publish(trainer, self.tracker.finish(self._step))
        self._stop()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._stop()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "validate" and not self._validated:
            # A rank without batches gets no other hook. It tells the others, which then each measure alone.
            Ranks(trainer.global_rank, trainer.world_size).gather(False)
        self._stop()
        self.tracker.load_state_dict(None)  # a checkpoint that was only validated is not the next fit's

    def _loop(self, trainer: Any, pictures: bool = True) -> Loop:
        sinks = [Sink.of_logger(logger) for logger in trainer.loggers] if trainer.is_global_zero else []
        is_logged = bool(sinks) and not trainer.fast_dev_run
        folder = f"{trainer.default_root_dir}/lightning_logs" if is_logged else None
        return Loop(
            runtime_of(trainer),
            Dashboard(self.tracker.prefix, sinks, pictures, trainer.state.fn == "fit", folder),
            steps=partial(steps_of, trainer),
            data=partial(probe_data, trainer),
            prepare=partial(prepare, trainer),
            optimizers=lambda: trainer.optimizers,
            folders=_folders(trainer) if trainer.is_global_zero else [],
        )

    def _refresh(self, trainer: Any) -> bool:
        """Publish values of the weights that a checkpoint would hold now. Averaged ones are not part of the curves."""
        with averaged_weights(trainer) as averaged:
            report = self.tracker.evaluate(self._step) if averaged else self.tracker.measure(self._step, force=True)
        self._publish(trainer, report)
        return report is not None

    def _publish(self, trainer: Any, report: Report | None) -> None:
        if report is not None:
            publish(trainer, tagged(self.tracker.prefix, report))

    def _stop(self) -> None:
        self._judges.close()
        for tracker in filter(None, (self.tracker, self._validation)):
            tracker.stop()


def _folders(trainer: Any) -> list[str]:
    """Return the run's folder, and then those around the checkpoint that it resumes from, which may have moved."""
    logs = [logger.log_dir for logger in trainer.loggers[:1] if isinstance(getattr(logger, "log_dir", None), str)]
    resumed = PurePosixPath(trainer.ckpt_path).parents[:2] if trainer.ckpt_path else ()
    return [*logs, f"{trainer.default_root_dir}/lightning_logs", *map(str, resumed)]
