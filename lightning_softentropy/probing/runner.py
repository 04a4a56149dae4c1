"""Run a model and pass on its hidden states, lined up with the batch's positions."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from ..functional.numerics import to_device
from .batches import describe, is_tokens, map_tensors, take_rows
from .host import Host, out_of_memory
from .isolation import evaluating, sharded_modules
from .models import find_subject
from .options import Settings
from .reader import Item, Reader
from .taps import Layer, Receiver, Tap, select_layers


class _Enough(BaseException):
    """Ends a forward pass after the last chosen layer. No ``except Exception`` in a model can catch it."""


class Runner:
    """Finds a model's layers, and learns their layout from one batch, so that set-up mistakes show at once."""

    def __init__(self, host: Host, settings: Settings, batch: Any) -> None:
        self.host = host
        self.settings = settings
        self.subject = find_subject(host.root, settings.submodule, settings.decoder, settings.forward_fn is not None)
        if any(map(torch.nn.parameter.is_lazy, host.root.parameters())):
            raise ValueError(
                "The model has lazy parameters, which measuring would initialise. Call it once beforehand."
            )
        self.reader = Reader(self.subject, settings)
        self.sharded = host.wrapper is not None or bool(sharded_modules(host.root))
        self.returned = False  # whether the states are the call's result, in place of what hooks see
        self.layers: list[Layer] = []
        with self.session():
            try:
                self._learn(batch)
            except Exception as error:
                if self.sharded or not out_of_memory(error):
                    raise
                size = len(self.reader.main(batch)[1])
                self._learn(take_rows(batch, slice(0, 1), size))

    @contextmanager
    def session(self) -> Iterator[None]:
        """The context in which to call :meth:`run`."""
        with evaluating(self.host.wrapper or self.host.root, self.host.device, self.settings.seed, self.sharded):
            yield

    def run(self, feed: Any, shape: tuple[int, ...], slots: list[int], receive: Receiver) -> None:
        """Call ``receive(slot, state)`` for each slot of ``layers``, with states of ``(*shape, width)``."""
        due = Counter({slot: self._sends[slot] for slot in slots})

        def on_state(slot: int, state: Tensor) -> None:
            due[slot] -= 1
            if due[slot] == 0:
                receive(slot, self._line_up(slot, state, shape, self._transposed[slot]))
                if not +due and not self.sharded:  # a sharded model must finish, to keep its collectives in step
                    raise _Enough

        with suppress(_Enough):
            self._forward(feed, slots, on_state)
        if +due:
            raise RuntimeError(f"The model skipped the layers {[self.layers[slot].name for slot in +due]} on a batch.")

    def _forward(self, feed: Any, slots: list[int], receive: Receiver) -> Any:
        hooked = [slot for slot in slots if not self.returned or self.layers[slot].place is None]

        def send(index: int, state: Tensor) -> None:
            receive(hooked[index], state)

        tap = Tap(self.subject, [self.layers[slot] for slot in hooked], send, send)
        tap.switch(True)
        try:
            output = self._call(feed)
        finally:
            tap.remove()
        for slot in slots:
            if slot not in hooked:
                receive(slot, self._states(output)[self.layers[slot].place or 0])
        return output

    def _call(self, feed: Any) -> Any:
        root = self.host.root
        feed = map_tensors(lambda tensor: to_device(tensor.clone(), self.host.device), feed)  # a model may write to it
        more = {"output_hidden_states": True, "return_dict": True} if self.returned else {}
        # Parameters are gathered by the outermost sharded module, so a call to a part of it goes through its forward.
        holders = [m for m in sharded_modules(root) if any(part is self.subject.model for part in m.modules())]
        inner = holders[0] if holders else root
        outer = self.host.wrapper or (inner if holders and inner is not self.subject.model else None)
        with self.host.precision():
            if outer is None:
                return self.reader.call(feed, **more)

            def redirected(*_: Any) -> Any:
                del inner.forward
                return self.reader.call(feed, **more)

            inner.forward = redirected
            try:
                return outer(feed)
            finally:
                vars(inner).pop("forward", None)

    def _states(self, output: Any) -> list[Tensor]:
        """Return the hidden states in a call's result, if that is what it holds."""
        side = ("decoder_" if self.subject.decoder else "encoder_") if self.subject.seq2seq else ""
        states = getattr(output, f"{side}hidden_states", output)
        states = [states] if isinstance(states, Tensor) else states
        if not isinstance(states, list | tuple) or not all(isinstance(s, Tensor) and s.ndim >= 2 for s in states):
            return []
        # Logits are no hidden states: where there are blocks to hook, only a run of like tensors overrules them.
        alike = len(states) > 1 and len({state.shape for state in states}) == 1
        return list(states) if alike or not self.subject.blocks else []

    def _learn(self, batch: Any) -> None:
        _, main = self.reader.main(batch)
        settings, subject = self.settings, self.subject
        asked = settings.layers
        by_name = asked is not None and all(
            isinstance(e, str) for e in ([asked] if isinstance(asked, int | str) else asked)
        )
        plain = subject.pretrained is None or settings.forward_fn is not None
        if not plain:
            batch = self._few(batch, 0)
            self.returned = not subject.blocks and not by_name
        states = []
        if not by_name and (self.returned or settings.forward_fn is not None):
            states = self._states(self._traced(batch, [])[0])
            self.returned = bool(states)
        self.layers = select_layers(subject, asked, len(states))
        slots = list(range(len(self.layers)))

        if plain and is_tokens(main) and not self.sharded and not subject.decoder:
            self.reader.axis = self._sequence_axis(batch, slots[-1:])
        if plain and main.shape[0] == main.shape[1]:  # a square would hide which way round the states are
            batch = self._few(batch, self.reader.axis)
        _, item, seen = self._traced(batch, slots)
        for slot, layer in enumerate(self.layers):
            most = 2 if layer.place == len(subject.blocks) and subject.backbone is None else 1  # see Tap
            if not 1 <= len(seen[slot]) <= most or not isinstance(seen[slot][-1], Tensor):
                raise ValueError(
                    f"Layer {layer.name} gave {len(seen[slot])} states in a forward pass, and one tensor is needed. "
                    "Choose others with layers=, or return the hidden states from forward_fn=."
                )
        states = [seen[slot][-1] for slot in slots]
        shape = tuple(item.fed.shape)
        if settings.forward_fn is not None and item.ids is not None and states[0].shape[:2] == (shape[0], shape[1] - 1):
            self.reader.ends_in_target, shape = True, (shape[0], shape[1] - 1)
        if item.ids is None and (states[0].ndim != 3 or main.ndim != 3 or states[0].shape[:2] != shape):
            self.reader.positions = states[0].shape[1] if states[0].ndim == 3 else 1
            shape = (shape[0], self.reader.positions)
        for view in settings.views().values():
            for state in states:
                view.shape(state.shape[-1])
        self._sends = [len(seen[slot]) for slot in slots]
        self._transposed = [state.shape[:2] != shape and state.shape[:2] == shape[::-1] for state in states]
        self.widths = [self._line_up(s, states[s], shape, self._transposed[s]).shape[-1] for s in slots]

    def _few(self, batch: Any, axis: int) -> Any:
        """Return the last sequences of a batch: two, unless that would leave it square or whole."""
        shape = self.reader.main(batch)[1].shape
        size = shape[axis]
        return take_rows(batch, slice(size - (2 if size > 2 and shape[1 - axis] != 2 else 1), size), size, axis)

    def _traced(self, batch: Any, slots: list[int], keep: bool = False) -> tuple[Any, Item, dict[int, list[Any]]]:
        """Run a whole forward pass, and note the states: unless ``keep``, only their shapes."""
        item = self.reader.read(batch)
        seen: dict[int, list[Any]] = {slot: [] for slot in slots}

        def note(slot: int, state: Any) -> None:
            seen[slot].append(
                state if keep or not isinstance(state, Tensor) else torch.empty(state.shape, device="meta")
            )

        try:
            return self._forward(item.feed, slots, note), item, seen
        except Exception as error:
            if out_of_memory(error):
                raise
            raise ValueError(
                f"Could not run {type(self.subject.model).__name__} on a batch that holds {describe(batch)}: "
                f"{type(error).__name__}: {error}\nSay how to run it with forward_fn=lambda module, batch: ..."
            ) from error

    def _sequence_axis(self, batch: Any, slots: list[int]) -> int:
        """Find the axis of the ids along which sequences lie: leaving some out does not change the others' states."""
        shape = self.reader.main(batch)[1].shape
        if 1 in shape:
            return int(shape[0] > 1)

        def state(of: Any) -> Tensor:
            return self._traced(of, slots, keep=True)[2][slots[0]][-1].float()

        changes = []
        for axis in (0, 1):
            self.reader.axis = axis
            try:
                whole, part = state(batch), state(self._few(batch, axis))
                changes.append(float((whole[-len(part) :, -part.shape[1] :] - part).norm() / part.norm()))
            except (ValueError, IndexError, RuntimeError, AttributeError):  # the real trace reports what is wrong
                changes.append(torch.inf)
            if changes[0] < 1e-5:
                return 0
        return int(changes[1] < 0.1 * changes[0])

    def _line_up(self, slot: int, state: Any, shape: tuple[int, ...], transposed: bool) -> Tensor:
        state = state.full_tensor() if hasattr(state, "full_tensor") else state  # a DTensor, under tensor parallelism
        state = state.transpose(0, 1) if transposed else state
        if state.ndim == 2 and shape[1] == 1:
            state = state[:, None]
        if state.ndim == 3:
            state = without_prompt(self.subject.model, state, shape[1])
        if state.shape[:-1] != shape:
            raise ValueError(
                f"Layer {self.layers[slot].name} has shape {tuple(state.shape)}, but the batch has {shape} positions. "
                "Choose layers with one vector a position, and give batches of just the tokens that the model reads."
            )
        return state


def without_prompt(model: Any, state: Tensor, length: int) -> Tensor:
    """Drop the virtual tokens that PEFT's prompt tuning puts before the text."""
    prompted = getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False)
    return state[:, -length:] if prompted else state
