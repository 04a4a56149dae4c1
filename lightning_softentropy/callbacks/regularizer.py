"""The Lightning callback that adds a soft-entropy term to the loss."""

import logging
import math
import numbers
from collections.abc import Callable
from typing import Any, Unpack

import torch
from torch import Tensor

from ..analysis.loaders import reading
from ..capture.batches import Batch
from ..capture.discovery import ModelNotRun
from ..capture.internals import keeping_version, training_loaders
from ..capture.layout import Layers
from ..capture.runtime import Runtime
from ..functional.estimator import EstimatorOptions
from ..losses import Form, SoftEntropyLoss
from .attached import AttachedPenalty
from .base import Callback
from .lightning_steps import pulls_its_batches, runtime_of, steps_of
from .monitor import StructureMonitor
from .own_loop import loop_runtime
from .penalty import Penalty

_log = logging.getLogger("lightning.pytorch.softentropy")

Weight = float | Callable[[int], float]
_MOST_BATCHES_WITHOUT_MODEL = 100  # in manual optimisation, where a critic may have the first turns


class EntropyRegularizer(Callback):
    """Adds ``weight * SoftEntropyLoss`` on chosen layers to the loss, with no change to the LightningModule.

    It logs ``<prefix>/term`` and ``<prefix>/entropy``. The loss that the module logs stays its own.

    Args:
        weight: A number, or a function of the optimiser steps completed. Positive spreads the representations, and
            negative compresses them.
        layers: Indexes as in transformers' ``hidden_states``, module names, or patterns. Their losses are averaged.
        form: ``"leaning"`` takes the entropy on points that lean towards where the vectors crowd, and ``"plain"`` on
            the paper's random points. The default is leaning, unless an option of the plain form is given.
        warmup_steps: Steps over which the weight rises from 0.
        stop_step: The step from which the weight is 0.
        submodule: The model to regularise, in a module that holds several.
        decoder: Regularise the decoder of an encoder-decoder model.
        pad_token_id: The padding token, where neither a mask nor the model names it.
        prefix: The group of the logged values. Two regularisers need different ones.
        seed: Seed of the points.
        target: Plain form: the entropy to aim for, in [0, 1].
        resample: Plain form: with False, keep the same points at every step.
        num_points: Plain form: how many points to draw. Default: 50.
        scale: Plain form: the cosines' factor in the softmax, or ``"calibrated"``. Default: 100.
        subspace_dim: Plain form: the width of slices whose entropies are averaged.
        points: Plain form: your own points, as ``sample_points`` gives them.
    """

    def __init__(
        self,
        weight: Weight = 0.1,
        *,
        layers: Layers = (-1,),
        form: Form | None = None,
        target: float | None = None,
        resample: bool = True,
        warmup_steps: int = 0,
        stop_step: int | None = None,
        submodule: str | None = None,
        decoder: bool = False,
        pad_token_id: int | None = None,
        prefix: str = "regularizer",
        **options: Unpack[EstimatorOptions],
    ) -> None:
        if not callable(weight) and not (isinstance(weight, numbers.Real) and math.isfinite(weight)):
            raise ValueError(f"weight must be a finite number or a function of the step, got {weight!r}.")
        if warmup_steps < 0 or (stop_step or 0) < 0:
            raise ValueError(f"warmup_steps and stop_step cannot be negative, got {warmup_steps} and {stop_step}.")
        self.weight = weight
        self.warmup_steps = warmup_steps
        self.stop_step = stop_step
        self.prefix = prefix
        self.criterion = SoftEntropyLoss(form=form, target=target, resample=resample, **options)
        self._where = (layers, submodule, decoder, pad_token_id)
        self.penalty: Penalty | None = None
        self.values: dict[str, Tensor] = {}  # of the latest batch, by tag
        self._attached: AttachedPenalty | None = None
        self._loaded = False  # whether a checkpoint has set the step
        self._backward_seen = False
        self._unobserved = 0  # batches whose step called no layer

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"penalty": None, "_attached": None}  # a copy is not part of the run

    @property
    def state_key(self) -> str:
        return f"EntropyRegularizer[{self.prefix}]"

    def weight_at(self, step: int) -> float:
        """Return the weight after ``step`` optimiser steps."""
        if self.stop_step is not None and step >= self.stop_step:
            return 0.0
        weight = self.weight(step) if callable(self.weight) else self.weight
        return weight * min(step / self.warmup_steps, 1) if self.warmup_steps else weight

    def attach(self, model: Any, optimizer: Any) -> None:
        """Regularise a loop of your own, which adds :meth:`loss` to its loss. The arguments are as the monitor's."""
        self.start(loop_runtime(model), [])
        assert self.penalty is not None
        self._attached = AttachedPenalty(self.penalty, model, optimizer)
        if self._loaded:
            self._attached.steps.count, self._loaded = self._step, False

    def loss(self) -> Tensor:
        """Return the weighted term of the latest forward pass, or 0 where gradients are off. Call it on every rank."""
        if self._attached is None or self.penalty is None:
            raise RuntimeError("loss() needs attach(model, optimizer) first. In a Trainer, the callback adds the term.")
        self.penalty.listen(False)
        if torch.is_grad_enabled() and not self._attached.has_new_pass:
            raise RuntimeError(
                "loss() found no forward pass with gradients since its last call. Call it once after each."
            )
        term = self.term(self._attached.steps.count) if torch.is_grad_enabled() else None
        self._attached.has_new_pass &= not torch.is_grad_enabled()
        return torch.zeros((), device=self.penalty.runtime.device) if term is None else term

    def close(self) -> None:
        """End what :meth:`attach` began."""
        self.stop()

    def state_dict(self) -> dict[str, Any]:
        """Return the step count, from which the points follow."""
        if self._attached is not None:
            self._step = self._global_step = self._attached.steps.count
        return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Continue a checkpoint's sequence of points."""
        super().load_state_dict(state_dict)
        if state_dict["format"] == 1 and self.criterion.form == "leaning":
            _log.warning(
                'This run began with the regulariser of 0.1.0. To go on with the same term, pass form="plain".'
            )
        self._loaded = self._attached is None
        if self._attached is not None:
            self._attached.steps.count = self._step

    def start(self, runtime: Runtime, others: list[Any]) -> None:
        """Take on a model, beside the run's other callbacks."""
        mine = self.criterion.estimator.points
        for other in others:
            theirs = other.tracker.settings.points if isinstance(other, StructureMonitor) else None
            if mine is not None and theirs is not None and torch.equal(mine.cpu(), theirs.cpu()):
                raise ValueError(
                    "The model would be trained on the monitor's points=, which it would learn. Change one."
                )
        self.stop()
        self.criterion.sync = runtime.ranks.size > 1
        self.penalty = Penalty(runtime, self.criterion, *self._where)

    def stop(self) -> None:
        """Take the hooks off."""
        if self._attached is not None:
            self._step = self._global_step = self._attached.steps.count
            self._attached.remove()
            self._attached = None
        if self.penalty is not None:
            self.penalty.remove()
        self.penalty = None

    def term(self, step: int, behind: Tensor | None = None) -> Tensor | None:
        """Return the weighted loss of the forward passes so far (or those ``behind`` a loss), or None at weight 0."""
        assert self.penalty is not None
        weight = self.weight_at(step)
        loss, entropy = self.penalty.take(step, behind)
        term = weight * loss
        self.values = {f"{self.prefix}/term": term.detach(), f"{self.prefix}/entropy": entropy}
        return term if weight else None

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self.start(runtime_of(trainer), trainer.callbacks)
        self._start_counting(trainer)
        self._unobserved = 0

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        assert self.penalty is not None
        if self.penalty.listener is None:
            self._observe(trainer, self.penalty, batch, batch_idx)
        self.penalty.begin(batch)
        self.values, self._backward_seen = {}, False

    def _observe(self, trainer: Any, penalty: Penalty, content: Any, batch_idx: int) -> None:
        module = trainer.lightning_module
        if pulls_its_batches(module.training_step):
            with reading(training_loaders(trainer), given=True) as batches:
                _, content = next(batches)
        try:
            penalty.observe(steps_of(trainer, "training"), Batch.as_seen(content, "training"), batch_idx)
        except ModelNotRun as error:
            self._unobserved += 1
            if module.automatic_optimization or error.__cause__ or self._unobserved > _MOST_BATCHES_WITHOUT_MODEL:
                raise

    @torch.compiler.disable
    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Tensor) -> None:
        if self.penalty is None or not self.penalty.active:
            return
        self.penalty.listen(False)
        self._backward_seen = True
        # In manual optimisation a loss may not involve the model at all, or use a forward pass that has had its term.
        behind = None if pl_module.automatic_optimization else loss
        if (behind is None or self.penalty.waiting(behind)) and (term := self.term(self._step, behind)) is not None:
            # Lightning has divided and scaled the loss already, and a second backward would break DDP.
            term = term / trainer.accumulate_grad_batches
            scaler = getattr(trainer.precision_plugin, "scaler", None)
            term = term if scaler is None else scaler.scale(term)
            # Only the gradient is added, so the value that the module may yet log, or backward may need, is the same.
            with keeping_version(loss):
                loss.add_((term - term.detach()).to(loss.device))

    def on_after_backward(self, trainer: Any, pl_module: Any) -> None:
        if self.penalty is not None and self._backward_seen:
            self.penalty.listen(True)  # a step may go forward again, as in LBFGS or a GAN

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        assert self.penalty is not None
        trained = self._backward_seen or trainer.global_step != self._global_step
        other_loss = self._backward_seen and self.penalty.waiting()  # such as a critic's, before the model's turn
        self.penalty.end()
        self._backward_seen = False
        if (
            trained
            and self.penalty.listener
            and not (self.penalty.used or other_loss or pl_module.automatic_optimization)
        ):
            raise self.penalty.nothing_captured()
        pl_module.log_dict(self.values, on_step=True, on_epoch=False, batch_size=1)
        self._count(trainer)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.stop()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self.stop()
