"""The regulariser's work, for any trainer: capture the chosen layers of a training step, and make a loss of them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..capture.batches import Batch
from ..capture.discovery import discover
from ..capture.internals import forget_compiled_graphs
from ..capture.isolation import ours
from ..capture.layout import Layers, Layout
from ..capture.listener import Kind, Listener
from ..capture.models import find_model
from ..capture.padding import batch_tokens, read_text
from ..capture.runtime import Runtime, Step
from ..losses import Masked, SoftEntropyLoss


class Captured(NamedTuple):
    """A layer's state in one forward pass, with what says where its padding is."""

    slot: int
    state: Tensor
    forward_pass: int
    ids: Tensor | None
    told: list[dict[str, Any]]


class Penalty:
    """Its hooks stay on a model for a whole run, since a compiled model never calls one that is added later."""

    def __init__(
        self,
        runtime: Runtime,
        loss: SoftEntropyLoss,
        layers: Layers,
        submodule: str | None,
        decoder: bool,
        pad_token_id: int | None,
    ) -> None:
        self.runtime = runtime
        self.loss = loss
        self.layers = layers
        self.pad_token_id = pad_token_id
        self.model = find_model(runtime.root, submodule, decoder)
        self.listener: Listener | None = None
        self.active = False
        self.used = False
        self._events: list[tuple[Kind, int, Any]] = []
        self._captured: list[Captured] = []
        self._unblocked: list[tuple[int, int, Any]] = []  # last states with no block before them, and their places
        self._has_run_blocks = False
        self._passes = 0
        self._batch: Any = None
        self._operations = ExitStack()
        forget_compiled_graphs()  # those from before the run, as a learning-rate finder leaves, lack the hooks

    @property
    def layout(self) -> Layout:
        assert self.listener is not None
        return self.listener.layout

    def observe(self, steps: Sequence[Step], batch: Batch, number: int = 0) -> None:
        """Learn the model's layout from rank 0's batch, and hook it. Call it on every rank."""
        batch = self.runtime.ranks.broadcast(batch)
        if not self.runtime.sharded:  # eval mode comes first, since it skips no block at random
            steps = [*steps, *(Step(f"{step.name} in training mode", partial(self._training, step)) for step in steps)]
        advice = "Add SoftEntropyLoss in your training step instead."
        _, layout = discover(self.runtime, self.model, steps, batch, self.layers, number, advice)
        self.listener = Listener(layout, range(len(layout.layers)), self._hear, all_tokens=False)
        if layout.model.backbone is None:
            self.listener.on_blocks(self._hear_block)

    def _training(self, step: Step, *arguments: Any) -> None:
        self.runtime.root.train()
        with torch.enable_grad():
            step.call(*arguments)

    def remove(self) -> None:
        """Take the hooks off."""
        self.end()
        if self.listener is not None:
            self.listener.remove()

    def begin(self, batch: Any) -> None:
        """Start capturing, for a training batch."""
        self.end()
        self._batch = batch
        self.listen(True)

    def end(self) -> None:
        """Stop capturing, and let go of the graph."""
        self.listen(False)
        self._events, self._unblocked, self._captured, self._batch = [], [], [], None
        self._has_run_blocks = False

    def listen(self, active: bool) -> None:
        """Pause or go on. Checkpointed blocks run again in backward, which must not be heard."""
        self._operations.close()
        self.active = active and self.listener is not None
        if self.listener is not None and active:
            self._operations.enter_context(self.listener.operations())

    def _hear(self, kind: Kind, index: int, value: Any) -> None:
        if self.active and not ours.is_running:  # a compiler traces this, so the events are interpreted later
            is_last = kind == "state" and self.layout.layers[index].is_last
            # Another part of the model, such as a head for later tokens, may call the final norm as well.
            if not is_last or self._has_run_blocks or self.model.backbone is not None:
                self._events.append((kind, index, value))
            else:
                self._unblocked.append((len(self._events), index, value))
            self._has_run_blocks &= not is_last

    def _hear_block(self, _: Any) -> None:
        if not ours.is_running:
            self._has_run_blocks = True

    def _interpret(self) -> None:
        """Pair each state with the tokens and masks that came before it."""
        layout = self.layout
        lookups: list[Tensor] = []
        told: list[dict[str, Any]] = [{} for _ in layout.told]
        calls: Counter[int] = Counter()
        events, self._events = self._events, []
        for place, index, value in self._unblocked[:1]:
            if not any(event[:2] == ("state", index) for event in events):  # LayerDrop has skipped every block
                events.insert(place, ("state", index, value))
        self._unblocked = []
        self._passes += 1
        for kind, index, value in events:
            if kind == "tokens":
                lookups.append(value)
                calls.clear()
                self._passes += 1
            elif kind == "told":
                told = [value if place == index else other for place, other in enumerate(told)]
            else:
                ids = (
                    layout.by_sequence(lookups[-1 - layout.later_lookups]) if lookups[layout.later_lookups :] else None
                )
                self._capture(Captured(index, value, self._passes, ids, told), calls[index])
                calls[index] += 1

    def _capture(self, captured: Captured, call: int) -> None:
        layer = self.layout.layers[captured.slot]
        site = layer.site
        if layer.is_last and site.call and self.layout.tokens:  # however many rounds there are, the final one counts
            self._captured = [c for c in self._captured if (c.slot, c.forward_pass) != (captured.slot, self._passes)]
            self._captured.append(captured)
        elif not isinstance(site.owner, nn.Module) or call % site.calls == site.call:
            self._captured.append(captured)

    def waiting(self, loss: Tensor | None = None) -> list[Captured]:
        """Return the captured states that have a gradient; with ``loss``, only of the forward passes that it uses."""
        if self._events or self._unblocked:
            self._interpret()
        entries = [entry for entry in self._captured if getattr(entry.state, "requires_grad", False)]
        if loss is None or not entries:
            return entries
        nodes = set(_graph(loss))
        passes = {entry.forward_pass for entry in entries if _nodes_of(entry.state) & nodes}
        return [entry for entry in entries if entry.forward_pass in passes]

    def take(self, step: int, loss: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the loss and the entropy of the :meth:`waiting` states, which are then used up.

        A layer that the step skipped, as LayerDrop does, has no positions in that step.
        """
        if self.listener is None:
            raise self.nothing_captured()
        entries = self.waiting(loss)
        without_gradient = {entry.slot for entry in self._captured} - {entry.slot for entry in self.waiting()}
        if without_gradient or not (self.used or self._passes):
            raise self.nothing_captured([self.layout.layers[slot].name for slot in sorted(without_gradient)])
        if entries and not self.used and not self._trainable(entries[-1].state):
            raise self.nothing_captured()
        self.used |= bool(entries)
        layers: list[list[Masked]] = [[] for _ in self.layout.layers]
        for entry in entries:
            layers[entry.slot].append(self._masked(entry))
        self._captured = [entry for entry in self.waiting() if not any(entry is taken for taken in entries)]
        for parts, layer in zip(layers, self.layout.layers, strict=True):
            if not parts:
                parts.append((torch.zeros(0, layer.width, device=self.runtime.device), None))
        return self.loss.over_layers(layers, step)

    def _trainable(self, state: Tensor) -> bool:
        """Gradient checkpointing makes even a frozen model's states ask for gradients, and may hide its parameters."""
        own = (self.model.backbone or self.model.module).parameters()
        upstream = (getattr(node, "variable", None) for node in _graph(state))
        return any(p.requires_grad for p in own) or any(isinstance(leaf, nn.Parameter) for leaf in upstream)

    def nothing_captured(self, names: list[str] | None = None) -> RuntimeError:
        """Return the error for a step that could not be regularised."""
        return RuntimeError(
            f"EntropyRegularizer captured no hidden state with a gradient from the layers {names or self.layers} of "
            f"{type(self.model.module).__name__}. They are frozen, or lie inside a block under reentrant checkpointing "
            "(set use_reentrant=False); or the step does not call the model, or bypasses manual_backward. Choose "
            "other layers=, or add SoftEntropyLoss in your training step."
        )

    def _masked(self, entry: Captured) -> Masked:
        """Pair a state with its padding."""
        layout = self.layout
        ids = batch_tokens(layout, self._batch) if entry.ids is None else entry.ids
        if entry.state.ndim == 2 and (ids is None or len(entry.state) != ids.numel()):  # one vector a sequence
            return entry.state, None
        state = layout.line_up(entry.slot, entry.state, None if ids is None else ids.shape)
        text = read_text(layout, ids, entry.told, self._batch, layout.window, self.pad_token_id, state)
        if layout.layers[entry.slot].time_first:  # as it lies in memory, which saves a copy
            return state.transpose(0, 1), text.mask.T
        return state, text.mask


def _nodes_of(state: Tensor) -> set[Any]:
    """Return a state's autograd node and, since it may be a sum that the model itself never made, its operands'."""
    node = state.grad_fn
    is_sum = node is not None and node.name().startswith("AddBackward")
    return {node, *(parent for parent, _ in node.next_functions)} if node is not None and is_sum else {node}


def _graph(tensor: Tensor) -> Iterator[Any]:
    """Yield the autograd nodes that a tensor depends on."""
    seen, stack = {None}, [tensor.grad_fn]
    while stack:
        if (node := stack.pop()) not in seen:
            seen.add(node)  # type: ignore[arg-type]
            yield node
            stack += [parent for parent, _ in node.next_functions]  # type: ignore[union-attr]
