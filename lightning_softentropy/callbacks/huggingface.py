"""Run the monitor and the regulariser in the Trainer of transformers."""

import base64
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import TrainerCallback

from ..capture.batches import Batch, Origin
from ..capture.internals import prepare_inputs
from ..capture.ranks import Ranks
from ..capture.runtime import Runtime, Step
from ..capture.sharding import patched
from ..reporting.dashboard import Dashboard
from ..reporting.loggers import Sink
from ..tracking.loop import Loop
from ..tracking.stored import pack, unpack
from .monitor import StructureMonitor
from .regularizer import EntropyRegularizer


def attach(trainer: Any, *callbacks: StructureMonitor | EntropyRegularizer) -> None:
    """Add callbacks to a ``transformers.Trainer``, before ``trainer.train()``.

    Its own callbacks see neither the batches nor the loss, nor hear of exceptions, so this also wraps the trainer's
    ``training_step`` and ``train``.
    """
    for callback in callbacks:
        if not isinstance(callback, StructureMonitor | EntropyRegularizer):
            raise TypeError(f"attach takes a StructureMonitor or an EntropyRegularizer, got {type(callback).__name__}.")
    adapter = _Adapter(trainer, list(callbacks))
    trainer.add_callback(adapter)
    trainer.training_step = partial(adapter.training_step, trainer.training_step)
    train = trainer.train

    @wraps(train)
    def train_then_clean_up(*args: Any, **kwargs: Any) -> Any:
        try:
            return train(*args, **kwargs)
        finally:
            adapter.stop()

    trainer.train = train_then_clean_up


class _Adapter(TrainerCallback):
    def __init__(self, trainer: Any, callbacks: list[Any]) -> None:
        self.trainer = trainer
        self.monitors = [c for c in callbacks if isinstance(c, StructureMonitor)]
        self.regularizers = [c for c in callbacks if isinstance(c, EntropyRegularizer)]
        self.sinks: list[Sink] = []

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        trainer = self.trainer
        if self.regularizers and args.n_gpu > 1:
            raise ValueError("The regulariser does not work under DataParallel. Start one process a GPU with torchrun.")
        self.sinks = self._sinks() if state.is_world_process_zero else []
        runtime = self._runtime()
        for monitor in self.monitors:
            if saved := state.stateful_callbacks.get(monitor.state_key):
                monitor.load_state_dict(unpack(torch.frombuffer(bytearray(base64.b64decode(saved)), dtype=torch.uint8)))
            display = Dashboard(monitor.tracker.prefix, self.sinks, folder=args.output_dir if self.sinks else None)
            loop = Loop(runtime, display, self._steps, self._validation_data, folders=[args.output_dir])
            loop.optimizers = lambda: [trainer.optimizer]
            monitor.tracker.start(loop, state.global_step)
        for regularizer in self.regularizers:
            regularizer.start(runtime, self.monitors)

    def _runtime(self) -> Runtime:
        trainer, args = self.trainer, self.trainer.args
        parallelism = getattr(trainer.accelerator, "parallelism_config", None)
        if getattr(parallelism, "cp_size", 1) > 1 or getattr(parallelism, "sp_size", 1) > 1:
            raise ValueError(
                "Under context or sequence parallelism no rank holds a whole sequence, so the callbacks cannot be "
                "attached. Measure the saved checkpoints with `softentropy analyze`, and add SoftEntropyLoss by hand."
            )
        ranks = Ranks(args.process_index, args.world_size, share_work=trainer.get_tp_size() == 1)
        runtime = Runtime.of(trainer.model, trainer.model_wrapped, args.device, ranks, trainer.accelerator.autocast)
        runtime.beside = lambda: [vars(trainer)]
        return runtime

    def _steps(self, origin: Origin = "training") -> list[Step]:
        trainer = self.trainer
        model = self._runtime().root

        def compute_loss(inputs: Any, *_: Any) -> None:
            with patched(trainer, "log", lambda *args, **kwargs: None), trainer.compute_loss_context_manager():
                trainer.compute_loss(model, prepare_inputs(trainer, inputs))

        return [Step("compute_loss", compute_loss)]

    def training_step(self, step: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Tensor:
        trainer = self.trainer
        accelerator, now = trainer.accelerator, trainer.state.global_step
        for monitor in self.monitors:
            monitor.tracker.before_step([inputs], now)
        penalties = [(r, r.penalty) for r in self.regularizers if r.penalty is not None]
        for _, penalty in penalties:
            if penalty.listener is None:
                penalty.observe(self._steps(), Batch.as_seen(inputs, "training"))
            penalty.begin(inputs)
        backward = accelerator.backward

        def backward_with_terms(loss: Tensor, **options: Any) -> None:
            for _, penalty in penalties:
                penalty.listen(False)
            terms = [term.to(loss.device) for r, _ in penalties if (term := r.term(now)) is not None]
            for _, penalty in penalties:
                penalty.end()
            backward(loss + sum(terms) / trainer.current_gradient_accumulation_steps if terms else loss, **options)

        with patched(accelerator, "backward", backward_with_terms):
            loss = step(model, inputs, *args, **kwargs)
        for monitor in self.monitors:
            monitor.tracker.note_loss(loss * trainer.current_gradient_accumulation_steps)
        return loss

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        last = control.should_training_stop
        for monitor in self.monitors:
            if last or monitor.tracker.due(state.global_step):
                monitor.tracker.measure(state.global_step, force=last)
        self.on_epoch_end(args, state, control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if control.should_save:
            self._store(args, state)
        if control.should_training_stop:  # before the Trainer loads its best model, or closes its writers
            for monitor in self.monitors:
                monitor.tracker.finish(state.global_step)
                monitor.tracker.draw()

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if args.save_strategy == "best":  # the Trainer decides only after this whether to save
            self._store(args, state)

    def _store(self, args: Any, state: Any) -> None:
        for monitor in self.monitors:
            if state.is_world_process_zero:
                monitor.tracker.save_probe(args.output_dir)
            packed = pack(monitor.state_dict()).numpy().tobytes()
            state.stateful_callbacks[monitor.state_key] = base64.b64encode(packed).decode()

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        if "loss" not in logs:
            return
        for regularizer in self.regularizers:
            for sink in self.sinks:
                sink.scalars({name: float(value) for name, value in regularizer.values.items()}, state.global_step)

    def stop(self) -> None:
        for monitor in self.monitors:
            monitor.tracker.stop()
        for regularizer in self.regularizers:
            regularizer.stop()

    @contextmanager
    def _validation_data(self) -> Iterator[tuple[Any, Origin]]:
        trainer = self.trainer
        datasets = trainer.eval_dataset
        names = [] if datasets is None else datasets if isinstance(datasets, Mapping) else [datasets]
        # Accelerate's loaders hold this rank's share of the batches, and the whole is wanted.
        loaders = [
            DataLoader(d.dataset, trainer.args.eval_batch_size, collate_fn=d.collate_fn, num_workers=d.num_workers)
            for d in map(trainer.get_eval_dataloader, names)
        ]
        yield loaders or None, "validation"

    def _sinks(self) -> list[Sink]:
        trainer = self.trainer
        sinks = [Sink(lambda values, step: trainer.state.log_history.append({**values, "step": step}))]
        for callback in trainer.callback_handler.callbacks:
            if getattr(callback, "tb_writer", None) is not None:
                sinks.append(Sink.of_writer(callback.tb_writer))
            elif type(callback).__module__.startswith("transformers.integrations"):
                sinks.append(Sink(partial(self._report_to, callback)))
        return sinks

    def _report_to(self, callback: Any, values: Mapping[str, float], step: int) -> None:
        trainer = self.trainer
        callback.on_log(trainer.args, trainer.state, trainer.control, logs=dict(values), model=trainer.model)
