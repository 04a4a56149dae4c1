"""The regulariser's work, for any trainer: capture the chosen layers of a training step, and make a loss of them."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from ..losses import Masked, SoftEntropyLoss
from ..probing.batches import batch_first, fields, input_key, is_tokens
from ..probing.models import find_subject
from ..probing.options import Layers
from ..probing.padding import decoder_mask, find_mask
from ..probing.runner import without_prompt
from ..probing.taps import Tap, ends, select_layers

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
        self.used = False
        self._arguments: Any = None
        self._batch: Any = None
        # Which way round things lie, as last seen on a batch that was not square.
        attention = getattr(subject.blocks[0], "self_attn", None) if subject.blocks else None
        self._states_time_first = isinstance(attention, nn.MultiheadAttention) and not attention.batch_first
        self._ids_time_first = False
        self._entry = subject.backbone or (ends(subject.blocks[0])[0] if subject.blocks else None)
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

    def waiting(self, loss: Tensor | None = None) -> list[tuple[int, Tensor, Any]]:
        """Return the captured states that have a gradient; with ``loss``, only of the forward passes that it uses."""
        entries = [entry for entry in self.captured if getattr(entry[1], "requires_grad", False)]
        if loss is None or not entries:
            return entries
        nodes = set(_graph(loss))
        passes = {id(arguments) for _, state, arguments in entries if state.grad_fn in nodes}
        return [entry for entry in entries if id(entry[2]) in passes]

    def take(self, step: int, loss: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the loss and the entropy of the :meth:`waiting` states, which are then used up."""
        entries = self.waiting(loss)
        layers: list[list[Masked]] = [[] for _ in self.layers]
        for slot, state, arguments in entries:
            layers[slot].append(self._masked(state, arguments))
        self.captured = [entry for entry in self.waiting() if not any(entry is taken for taken in entries)]
        if missing := [layer.name for layer, parts in zip(self.layers, layers, strict=True) if not parts]:
            raise self.nothing_captured(missing)
        if not self.used and not self._trainable(entries[-1][1]):
            raise self.nothing_captured()
        self.used = True
        return self.loss.over_layers(layers, step)

    def _trainable(self, state: Tensor) -> bool:
        """Gradient checkpointing makes even a frozen model's states ask for gradients, and may hide its parameters."""
        own = (self.subject.backbone or self.subject.model).parameters()
        upstream = (getattr(node, "variable", None) for node in _graph(state))
        return any(p.requires_grad for p in own) or any(isinstance(leaf, nn.Parameter) for leaf in upstream)

    def nothing_captured(self, names: list[str] | None = None) -> RuntimeError:
        """Return the error for a step that could not be regularised."""
        return RuntimeError(
            f"EntropyRegularizer captured no hidden state with a gradient from the layers "
            f"{names or [layer.name for layer in self.layers]} of {type(self.subject.model).__name__}. They are "
            "frozen, skipped, called through forward() past their hooks, or were compiled and run before fit began; or "
            "the step bypasses manual_backward. Choose other layers=, or add SoftEntropyLoss in your training step."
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
        """Pair a state with its padding."""
        subject = self.subject
        state = state.full_tensor() if hasattr(state, "full_tensor") else state  # a DTensor, under tensor parallelism
        if state.ndim == 2 and subject.backbone is None:  # one vector a sequence
            return state, None
        if state.ndim != 3:
            raise ValueError(f"A regularised layer has shape {tuple(state.shape)}, not (batch, seq, width).")
        call = {}
        if arguments is not None and self._entry is not None:
            names = inspect.signature(self._entry.forward).parameters
            call = {**dict.fromkeys(names), **dict(zip(names, arguments[0], strict=False)), **arguments[1]}
        parts = fields(self._batch)
        if (key := input_key(parts)) is not None and is_tokens(parts[key]):
            state = without_prompt(subject.model, state, parts[key].shape[1])
        if (mask := self._mask(state, call, parts)) is None:
            return state, None

        if len(mask) == len(state) and mask.shape[1] == state.shape[1] + 1:  # the last token is only a target
            mask = mask[:, :-1]
        if mask.shape[0] != mask.shape[1] and mask.shape in (state.shape[:2], state.shape[1::-1]):
            self._states_time_first = mask.shape != state.shape[:2]
        lined_up = mask.T if self._states_time_first else mask
        if lined_up.shape == state.shape[:2]:
            return state, lined_up
        if mask.all():  # the module reshapes its batch, and there is no padding to follow
            return state, None
        raise ValueError(
            f"A regularised layer has shape {tuple(state.shape)} and the batch's padding {tuple(mask.shape)}, so "
            "padding would count. Pass attention_mask to the model, or add SoftEntropyLoss in your training step."
        )

    def _mask(self, state: Tensor, call: dict[Any, Any], parts: dict[Any, Any]) -> Tensor | None:
        """Return the ``(batch, seq)`` mask that the model was told of, or else the one that the batch shows."""
        subject = self.subject
        padding = call.get("tgt_key_padding_mask", call.get("src_key_padding_mask"))
        if isinstance(padding, Tensor) or "tgt_key_padding_mask" in call:
            return None if padding is None else padding == 0
        told = call.get("attention_mask")
        if subject.backbone is not None and isinstance(told, Tensor) and told.ndim == 2:
            return told if subject.model is subject.pretrained else told[:, -state.shape[1] :]  # less PEFT's prefix
        if subject.decoder:
            return decoder_mask(parts, call["input_ids"], subject) if is_tokens(call.get("input_ids")) else None
        if subject.after_another:
            raise ValueError("The padding of a decoder of your own cannot be told. Add SoftEntropyLoss in your step.")
        for source in (parts, call):
            if (key := input_key(source)) is not None and is_tokens(ids := source[key]):
                if self._states_time_first and ids.shape[0] != ids.shape[1]:
                    self._ids_time_first = ids.shape == state.shape[:2]
                return find_mask(batch_first(source, key, self._ids_time_first), key, subject, self.pad_token_id)
        return parts.get("attention_mask")


def _graph(tensor: Tensor) -> Iterator[Any]:
    """Yield the autograd nodes that a tensor depends on."""
    seen, stack = {None}, [tensor.grad_fn]
    while stack:
        if (node := stack.pop()) not in seen:
            seen.add(node)  # type: ignore[arg-type]
            yield node
            stack += [parent for parent, _ in node.next_functions]  # type: ignore[union-attr]
