"""Run the monitor and the regulariser in the Trainer of transformers."""

import base64
from collections.abc import Mapping
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import TrainerCallback

from ..probing.host import Host
from ..reporting.loggers import Sink
from .keeper import pack, unpack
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
        ranks = (args.process_index, args.world_size)
        host = Host.of(trainer.model, args.device, *ranks, trainer.accelerator.autocast, trainer.model_wrapped, None)
        host.shares_work = trainer.get_tp_size() == 1
        for monitor in self.monitors:
            if saved := state.stateful_callbacks.get(monitor.state_key):
                monitor.load_state_dict(unpack(torch.frombuffer(bytearray(base64.b64decode(saved)), dtype=torch.uint8)))
            monitor.tracker.start(host, state.global_step, self.sinks, self._validation_data, lambda batch: batch)
        for regularizer in self.regularizers:
            regularizer.attach(trainer.model, args.world_size, self.monitors)

    def training_step(self, step: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Tensor:
        trainer = self.trainer
        accelerator, now = trainer.accelerator, trainer.state.global_step
        for monitor in self.monitors:
            monitor.tracker.before_batch(inputs, now)
        penalties = [(r, r.penalty) for r in self.regularizers if r.penalty is not None]
        for _, penalty in penalties:
            penalty.begin(inputs)
        backward = accelerator.backward

        def backward_with_terms(loss: Tensor, **options: Any) -> None:
            terms = [term for regularizer, _ in penalties if (term := regularizer.term(now)) is not None]
            for _, penalty in penalties:
                penalty.end()
            backward(loss + sum(terms) / trainer.current_gradient_accumulation_steps if terms else loss, **options)

        accelerator.backward = backward_with_terms
        try:
            return step(model, inputs, *args, **kwargs)
        finally:
            accelerator.backward = backward

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        last = control.should_training_stop
        for monitor in self.monitors:
            if last or monitor.tracker.due(state.global_step):
                monitor.tracker.measure(state.global_step, force=last)
        self.on_epoch_end(args, state, control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        for monitor in self.monitors if control.should_save else ():
            packed = pack(monitor.state_dict()).numpy().tobytes()
            state.stateful_callbacks[monitor.state_key] = base64.b64encode(packed).decode()
        if control.should_training_stop:  # before the Trainer loads its best model, or closes its writers
            for monitor in self.monitors:
                monitor.tracker.measure(state.global_step, force=True)
                monitor.tracker.draw()

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        for regularizer in self.regularizers if "loss" in logs else ():
            for sink in self.sinks:
                sink.scalars({name: float(value) for name, value in regularizer.values.items()}, state.global_step)

    def stop(self) -> None:
        for monitor in self.monitors:
            monitor.tracker.stop()
        for regularizer in self.regularizers:
            regularizer.detach()

    def _validation_data(self) -> Any:
        datasets = self.trainer.eval_dataset
        if datasets is None:
            return None
        loaders = map(self.trainer.get_eval_dataloader, datasets if isinstance(datasets, Mapping) else [datasets])
        # Accelerate's loaders hold this rank's share of the batches, and the whole is wanted.
        return [DataLoader(d.dataset, self.trainer.args.eval_batch_size, collate_fn=d.collate_fn) for d in loaders]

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
