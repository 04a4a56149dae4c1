"""Choose layers, and hand over their states as the model produces them."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from .models import Subject, named_modules
from .options import Layers

Receiver = Callable[[int, Tensor], None]


class Layer(NamedTuple):
    """A hidden state, by its place in ``hidden_states`` or as the output of a named module."""

    name: str
    place: int | None = None
    module: nn.Module | None = None


def select_layers(subject: Subject, layers: Layers | None, num_states: int | None = None) -> list[Layer]:
    """Resolve indexes, names and patterns. ``num_states`` is given when the states do not come from the blocks."""
    count = num_states or (len(subject.blocks) + 1 if subject.blocks else 0)
    if layers is None:
        layers = range(count or 1)
    chosen: list[Layer] = []
    for entry in [layers] if isinstance(layers, int | str) else layers:
        if isinstance(entry, str):
            chosen += _match(subject, entry)
        elif not count and entry == -1 and subject.backbone is not None:
            chosen.append(Layer("last", module=subject.backbone))
        elif not count:
            raise ValueError(subject.problem)
        elif -count <= entry < count:
            chosen.append(Layer(str(entry % count), entry % count))
        else:
            raise ValueError(f"There is no layer {entry}: the model's states are 0 (the embeddings) to {count - 1}.")
    if not chosen:
        raise ValueError("layers is empty. Give at least one index, name or pattern, or None for all layers.")
    return sorted(dict.fromkeys(chosen), key=lambda layer: count if layer.place is None else layer.place)


def _match(subject: Subject, pattern: str) -> list[Layer]:
    """Match the ends of dotted names. ``*`` stands for any part of one name, and never for a dot."""
    regex = re.compile(r"(.*\.)?" + "[^.]*".join(map(re.escape, pattern.split("*"))))
    inside = set(subject.model.modules())
    modules = {name: module for name, module in named_modules(subject.root) if name and module in inside}
    if matched := [Layer(name, module=module) for name, module in modules.items() if regex.fullmatch(name)]:
        return matched
    examples = [name for name, module in modules.items() if module in subject.blocks] or list(modules)
    raise ValueError(f"No layer found for {pattern!r}. The model's modules have names such as {examples[:4]}.")


def first_tensor(value: Any) -> Any:
    """Return the hidden state among a module's inputs or outputs, where it comes first."""
    if isinstance(value, Mapping):
        value = [value.get("last_hidden_state"), value.get("hidden_states"), *value.values()]
    if isinstance(value, tuple | list):
        return next((item for item in value if isinstance(item, Tensor) and item.is_floating_point()), None)
    return value


def ends(block: nn.Module) -> tuple[nn.Module, nn.Module]:
    """Return the modules that a block starts and ends with: itself, unless it is a list of parts that is not called."""
    return (block[0], block[-1]) if isinstance(block, nn.ModuleList) else (block, block)


class Tap:
    """Removable hooks that call ``receive(slot, state)`` while ``active``, with ``slot`` an index into ``layers``.

    State ``i`` is the input of block ``i``. The last is the backbone's output; in a plain model it is the last block's
    output, followed by ``replace(slot, state)`` if a norm takes that as its input. Where the residual is added
    outside the blocks, it is the output of the first norm after them.
    """

    def __init__(self, subject: Subject, layers: list[Layer], receive: Receiver, replace: Receiver) -> None:
        self.receive = receive
        self.replace = replace
        self.active = False
        self._calls: dict[int, int] = {}
        self._last_output: Tensor | None = None
        self._handed_on: Tensor | None = None
        self._chained = True  # whether a block's output is the next one's input
        self._handles: list[RemovableHandle] = []
        blocks = subject.blocks
        slots = {layer.place: slot for slot, layer in enumerate(layers)}
        for block in dict.fromkeys(blocks):
            turns = tuple(slots.get(place) for place, other in enumerate(blocks) if other is block)
            if any(slot is not None for slot in turns):
                self.before(ends(block)[0], partial(self._on_input, blocks.index(block), turns))
        for slot, layer in enumerate(layers):
            module = layer.module if layer.place != len(blocks) else subject.backbone
            if module is not None:
                self.after(module, partial(self._on_output, slot))
            elif layer.place == len(blocks):
                entry, exit_ = ends(blocks[-1])
                if len(blocks) > 1 and blocks[-2] is not blocks[-1]:
                    self.after(ends(blocks[-2])[1], self._on_block_before_last)
                    self.before(entry, self._on_last_input, first=True)
                self.after(exit_, partial(self._on_last_block, slot, blocks.count(blocks[-1])))
                inside = {part for block in blocks for part in block.modules()}
                for norm in subject.model.modules():
                    if "norm" in type(norm).__name__.lower() and norm not in inside:
                        self.after(norm, partial(self._on_norm, slot))

    def before(self, module: nn.Module, hook: Callable[..., Any], first: bool = False) -> None:
        """Add a hook ``(module, args, kwargs)`` that goes when the tap does."""
        self._handles.append(module.register_forward_pre_hook(hook, prepend=first, with_kwargs=True))

    def after(self, module: nn.Module, hook: Callable[..., Any]) -> None:
        """Add a hook ``(module, args, output)`` that goes when the tap does."""
        self._handles.append(module.register_forward_hook(hook))

    def switch(self, active: bool) -> None:
        """Start or stop listening, and forget any unfinished forward pass."""
        self.active, self._calls, self._last_output, self._handed_on = active, {}, None, None

    def remove(self) -> None:
        """Take every hook off the model."""
        self.switch(False)
        while self._handles:
            self._handles.pop().remove()

    def _turn(self, key: int, uses: int) -> int:
        """Count the calls of a shared block. Others keep no count, which would make compiled blocks recompile."""
        if uses == 1:
            return 0
        turn = self._calls.get(key, 0)
        self._calls[key] = (turn + 1) % uses
        return turn

    def _on_input(self, key: int, turns: tuple[int | None, ...], _: nn.Module, args: Any, kwargs: Any) -> None:
        if self.active and (slot := turns[self._turn(key, len(turns))]) is not None:
            state = first_tensor(args)
            self.receive(slot, first_tensor(kwargs) if state is None else state)

    def _on_output(self, slot: int, _: nn.Module, args: Any, output: Any) -> None:
        if self.active:
            self.receive(slot, first_tensor(output))

    def _on_block_before_last(self, _: nn.Module, args: Any, output: Any) -> None:
        if self.active:
            self._handed_on = first_tensor(output)

    def _on_last_input(self, _: nn.Module, args: Any, kwargs: Any) -> None:
        if self.active:
            self._chained = first_tensor([*args, *kwargs.values()]) is self._handed_on
            self._handed_on = None

    def _on_last_block(self, slot: int, uses: int, _: nn.Module, args: Any, output: Any) -> None:
        if self.active and self._turn(-1, uses) == uses - 1:
            self._last_output = first_tensor(output)
            if self._chained:
                self.receive(slot, first_tensor(output))

    def _on_norm(self, slot: int, _: nn.Module, args: Any, output: Any) -> None:
        if (
            self.active
            and args
            and self._last_output is not None
            and (args[0] is self._last_output or not self._chained)
        ):
            self._last_output = None
            (self.replace if self._chained else self.receive)(slot, first_tensor(output))
