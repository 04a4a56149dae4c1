"""The regulariser's work, for any trainer: capture the chosen layers of a training step, and make a loss of them."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..losses import Masked, SoftEntropyLoss
from ..probing.batches import fields, input_key, is_tokens
from ..probing.models import Subject, find_subject
from ..probing.options import Layers
from ..probing.padding import find_mask
from ..probing.reader import decoder_mask
from ..probing.runner import without_prompt
from ..probing.taps import Tap, select_layers

Weight = float | Callable[[int], float]


class Penalty:
    """Hooks that stay on a model for a whole run, since a compiled model never calls one that is added later."""

    def __init__(
        self,
        root: nn.Module,
        loss: SoftEntropyLoss,
        layers: Layers,
        submodule: str | None,
        decoder: bool,
        pad_token_id: int | None,
    ) -> None:
        self.loss = loss
        self.pad_token_id = pad_token_id
        self.subject = subject = find_subject(root, submodule, decoder)
        self.layers = select_layers(subject, layers)
        self.captured: list[tuple[int, Tensor, Any]] = []  # slot, state, and the arguments of its forward pass
        self._arguments: Any = None
        self._batch: Any = None
        self._time_first = _time_first(subject)  # how the states lie, for masks that are square
        self._entry = subject.backbone or next(iter(subject.blocks), None)
        self.tap = Tap(subject, self.layers, self._receive, self._replace)
        if self._entry is not None:
            self.tap.before(self._entry, self._on_entry, first=True)

    def begin(self, batch: Any) -> None:
        """Start capturing, for a training batch."""
        self.end()
        self._batch = batch
        self.tap.switch(True)

    def end(self) -> None:
        """Stop capturing, and let go of the graph."""
        self.tap.switch(False)
        self.captured, self._arguments, self._batch = [], None, None

    def ready(self) -> bool:
        """Whether the model has made a forward pass with gradients since :meth:`begin`."""
        return any(getattr(state, "requires_grad", False) for _, state, _ in self.captured)

    def take(self, step: int) -> tuple[Tensor, Tensor]:
        """Return the loss and the entropy of all the batch's forward passes, and stop capturing."""
        layers: list[list[Masked]] = [[] for _ in self.layers]
        for slot, state, arguments in self.captured:
            if getattr(state, "requires_grad", False):  # not a pass under no_grad, such as a teacher's
                layers[slot].append(self._masked(state, arguments))
        self.end()
        if missing := [layer.name for layer, parts in zip(self.layers, layers, strict=True) if not parts]:
            raise self.nothing_captured(missing)
        return self.loss.over_layers(layers, step)

    def nothing_captured(self, names: list[str] | None = None) -> RuntimeError:
        """Return the error for a step that could not be regularised."""
        return RuntimeError(
            f"EntropyRegularizer captured no hidden state with a gradient from the layers "
            f"{names or [layer.name for layer in self.layers]} of {type(self.subject.model).__name__}. They are "
            "frozen, skipped, called through forward() past their hooks, or were compiled and run before fit began. "
            "Choose other layers=, or add SoftEntropyLoss in your training step."
        )

    def _on_entry(self, _: nn.Module, args: Any, kwargs: Any) -> None:
        if self.tap.active:
            self._arguments = (args, dict(kwargs))

    def _receive(self, slot: int, state: Tensor) -> None:
        self.captured.append((slot, state, self._arguments))

    def _replace(self, slot: int, state: Tensor) -> None:
        self.captured = [entry for entry in self.captured if entry[0] != slot or entry[2] is not self._arguments]
        self._receive(slot, state)

    def _masked(self, state: Any, arguments: Any) -> Masked:
        """Pair a state with its padding: as the model was told of it, or else as the batch shows it."""
        subject = self.subject
        state = state.full_tensor() if hasattr(state, "full_tensor") else state  # a DTensor, under tensor parallelism
        if state.ndim != 3:
            if state.ndim == 2 and subject.backbone is None:  # one vector a sequence
                return state, None
            raise ValueError(
                f"A regularised layer has shape {tuple(state.shape)}, not (batch, seq, width). Choose another."
            )
        call = {}
        if arguments is not None and self._entry is not None:
            call = {
                **dict(zip(inspect.signature(self._entry.forward).parameters, arguments[0], strict=False)),
                **arguments[1],
            }
        parts = fields(self._batch)
        key = input_key(parts)
        if key is not None and is_tokens(parts[key]):
            state = without_prompt(subject.model, state, parts[key].shape[1])

        mask: Tensor | None
        told = call.get("attention_mask") if subject.backbone is not None else None
        if isinstance(padding := call.get("src_key_padding_mask"), Tensor):  # (batch, seq) in either order
            return state, (padding == 0).T if _time_first(subject) else padding == 0
        if isinstance(told, Tensor) and told.ndim == 2:
            mask = told if subject.model is subject.pretrained else told[:, -state.shape[1] :]  # less PEFT's prefix
        elif subject.decoder:
            ids = call.get("input_ids")
            mask = None if ids is None else decoder_mask(parts, ids, subject)
        elif key is not None and is_tokens(parts[key]):
            mask = find_mask(parts, key, subject, self.pad_token_id)
            if len(mask) == len(state) and mask.shape[1] == state.shape[1] + 1:  # the last token is only a target
                mask = mask[:, :-1]
        elif is_tokens(call.get("input_ids")):
            mask = find_mask(call, "input_ids", subject, self.pad_token_id)
        else:
            mask = parts.get("attention_mask")
        if mask is None:
            return state, None

        if mask.shape[0] != mask.shape[1] and mask.shape in (state.shape[:2], state.shape[1::-1]):
            self._time_first = mask.shape != state.shape[:2]
        lined_up = mask.T if self._time_first else mask
        if lined_up.shape == state.shape[:2]:
            return state, lined_up
        if mask.all():  # the module reshapes its batch, and there is no padding to follow
            return state, None
        raise ValueError(
            f"A regularised layer has shape {tuple(state.shape)} and the batch's padding {tuple(mask.shape)}, so "
            "padding would count. Pass attention_mask to the model, or add SoftEntropyLoss in your training step."
        )


def _time_first(subject: Subject) -> bool:
    """Whether the blocks say that they take ``(seq, batch, width)``."""
    attention = getattr(subject.blocks[0], "self_attn", None) if subject.blocks else None
    return isinstance(attention, torch.nn.MultiheadAttention) and not attention.batch_first
