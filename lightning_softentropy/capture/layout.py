"""Where a model's tokens, masks and hidden states can be seen."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn

from .hooks import Path, pick
from .models import Model, named_modules
from .windows import Window

Layers = Sequence[int | str] | int | str
LOOKUP = "lookup"  # the owner of an embedding that is a function and no module


class Site(NamedTuple):
    """A place in a forward pass."""

    owner: Any  # a module, one of torch's functions, or LOOKUP
    output: bool  # whether it is the owner's result, or among its arguments
    paths: tuple[Path, ...]  # the state is the sum of these, as where blocks hand on (branch, residual)
    call: int = 0  # which of the owner's calls
    calls: int = 1  # how many there are in a forward pass

    def value(self, given: Any) -> Any:
        """Return the tensor at this site, from the owner's arguments or result."""
        value, *others = (pick(given, path) for path in self.paths)
        for other in others:
            if other is not None:
                value = value + other
        return value


class Layer(NamedTuple):
    """A hidden state."""

    name: str  # its index as in transformers' hidden_states, or its module's name
    site: Site
    width: int
    time_first: bool = False
    is_last: bool = False
    norm: nn.Module | None = None  # the final one, if the model applies it to only some positions at a time


class Told(NamedTuple):
    """A module whose arguments tell of padding or documents."""

    module: nn.Module
    names: tuple[str, ...]
    time_first: tuple[str, ...] = ()  # the masks among them that are (seq, batch)


@dataclass
class Layout:
    """What was learnt of a model by watching one step."""

    model: Model
    layers: list[Layer]
    tokens: list[Site]  # the token embedding, and then any other that looks up the same ids
    told: list[Told]  # outermost first
    told_first: int = 0  # how many of them run before the first block ends
    later_lookups: int = 0  # calls of the token embedding between the tokens' own and the first layer
    batch_tokens: int | None = None  # with no embedding to watch: how many of the batch's last ids are only targets
    time_first: bool = False  # of the ids
    window: Window | None = None
    padding_idx: int | None = None
    parts: dict[str, nn.Module] = field(default_factory=dict)  # the embedding or block that makes each numbered layer
    anchor: Site | None = None  # the last block's output, after which a function's calls are counted

    def by_sequence(self, ids: Tensor) -> Tensor:
        """Turn ids to ``(sequences, positions)``, or back again."""
        if ids.ndim == 1:
            return ids[None]
        return ids.T if self.time_first else ids

    def line_up(self, slot: int, state: Tensor, shape: Sequence[int] | None) -> Tensor:
        """Return a layer's state as ``(sequences, positions, width)``. Without tokens, there may be no ``shape``."""
        layer, given = self.layers[slot], tuple(state.shape)
        if hasattr(state, "full_tensor"):  # a DTensor, under tensor parallelism
            state = state.full_tensor()
        if layer.norm is not None:
            state = layer.norm(state)
        if state.ndim == 2 and shape is not None and len(state) == shape[0] * shape[1]:
            state = state.unflatten(0, tuple(shape)[::-1] if layer.time_first else tuple(shape))
        if state.ndim == 2:
            state = state[:, None]
        elif layer.time_first:
            state = state.transpose(0, 1)
        if shape is not None and self.model.has_prompt:
            state = state[:, -shape[1] :]
        if state.ndim != 3 or (shape is not None and state.shape[:2] != tuple(shape)):
            wanted = "" if shape is None else f", but the model reads {tuple(shape)} positions"
            raise ValueError(
                f"Layer {layer.name} has shape {given}{wanted}. Choose layers with one vector a position, or return "
                "the hidden states from forward_fn=."
            )
        return state


def requested(model: Model, layers: Layers | None) -> tuple[list[int] | None, dict[str, nn.Module]]:
    """Split the ``layers`` option into indexes (None for all) and the modules that its names match."""
    if layers is None:
        return None, {}
    entries = [layers] if isinstance(layers, int | str) else list(layers)
    if not entries:
        raise ValueError("layers is empty. Give at least one index, name or pattern, or None for all layers.")
    named: dict[str, nn.Module] = {}
    for entry in entries:
        if isinstance(entry, str):
            named |= _match(model, entry)
    return [entry for entry in entries if not isinstance(entry, str)], named


def _match(model: Model, pattern: str) -> dict[str, nn.Module]:
    """Match the ends of dotted names. ``*`` stands for any part of one name, and never for a dot."""
    regex = re.compile(r"(.*\.)?" + "[^.]*".join(map(re.escape, pattern.split("*"))))
    inside = {*model.module.modules(), *model.scope}
    modules = {name: module for name, module in named_modules(model.root) if name and module in inside}
    if matched := {name: module for name, module in modules.items() if regex.fullmatch(name)}:
        return matched
    examples = [name for name, module in modules.items() if module in model.blocks] or list(modules)
    raise ValueError(f"No layer found for {pattern!r}. The model's modules have names such as {examples[:4]}.")


def places(indexes: list[int] | None, count: int) -> list[int]:
    """Return the places among ``count`` states that some indexes mean, in order."""
    for index in indexes or ():
        if not -count <= index < count:
            raise ValueError(f"There is no layer {index}: the model's states are 0 (the embeddings) to {count - 1}.")
    return list(range(count)) if indexes is None else sorted({index % count for index in indexes})
