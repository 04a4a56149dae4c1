"""What both Lightning callbacks need."""

from typing import Any

import lightning.pytorch
import pytorch_lightning

from ..tracking.stored import FORMAT, check_format


class Callback(lightning.pytorch.Callback, pytorch_lightning.Callback):  # type: ignore[misc]
    """A callback for the Trainer of either package, which counts optimiser steps.

    ``trainer.global_step`` counts each optimiser's steps apart, so with two it runs at twice the loss curve's axis.
    """

    _step = 0
    _global_step = 0

    def _start_counting(self, trainer: Any) -> int:
        if trainer.global_step != self._global_step:  # no count of ours came with the checkpoint
            self._step = trainer.global_step // max(len(trainer.optimizers), 1)
            self._global_step = trainer.global_step
        return self._step

    def _count(self, trainer: Any) -> bool:
        """Call at the end of a batch. Returns whether it completed a step."""
        stepped = trainer.global_step != self._global_step
        self._step += stepped
        self._global_step = trainer.global_step
        return stepped

    def on_init_end(self, *_: Any, **__: Any) -> None:
        """Only the Trainer of transformers calls this."""
        raise TypeError("Add this callback with lightning_softentropy.callbacks.huggingface.attach(trainer, callback).")

    def state_dict(self) -> dict[str, Any]:
        """Return the step count, with the version of the format."""
        return {"format": FORMAT, "step": self._step, "global_step": self._global_step}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore what :meth:`state_dict` gave."""
        check_format(state_dict, type(self).__name__)
        self._step, self._global_step = state_dict["step"], state_dict["global_step"]
