"""Hear a model's tokens, masks and hidden states as it produces them."""

from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, Literal, Self

from torch import Tensor, nn

from ..functional.numerics import to_device
from .hooks import Arguments, Hooks, Operations, looked_up
from .layout import LOOKUP, Layout, Site
from .models import callable_parts
from .runtime import Enough

Kind = Literal["tokens", "told", "state"]
Hear = Callable[[Kind, int, Any], Any]


class Listener:
    """Hooks that call ``hear(kind, index, value)`` each time that a site's owner runs.

    The index is into the layout's ``tokens``, ``told`` or ``layers``. For tokens, ``hear`` may return others to embed.
    """

    def __init__(self, layout: Layout, slots: Iterable[int], hear: Hear, all_tokens: bool = True) -> None:
        self.layout = layout
        self.hear = hear
        self._hooks = hooks = Hooks()
        self._lookups: list[int] = []  # the token sites that are functions
        self._functions: list[int] = []  # the layers that are results of functions
        self._calls: Counter[Any] = Counter()
        self._anchor_calls = 0
        for slot in slots:
            site = layout.layers[slot].site
            if not isinstance(site.owner, nn.Module):
                self._functions.append(slot)
            elif site.output:
                hooks.after(site.owner, partial(self._on_state, slot, site))
            else:
                hooks.before(site.owner, partial(self._on_state, slot, site))
            backbone = layout.model.backbone
            if backbone is not None and site.owner is backbone and site.paths[0][:1] == ("hidden_states",):
                hooks.before(backbone, lambda _: {"output_hidden_states": True, "return_dict": True})
        # Each of these goes ahead of the hooks before it, so that a block's mask is heard before its state.
        for index, told in enumerate(layout.told):
            hooks.before(told.module, partial(self._on_told, index, told.names))
        for index, site in enumerate(layout.tokens if all_tokens else layout.tokens[:1]):
            if site.owner is LOOKUP:
                self._lookups.append(index)
            else:
                hooks.before(site.owner, partial(self._on_tokens, index, site))
        if self._functions and layout.anchor is not None:
            hooks.after(layout.anchor.owner, self._on_anchor)

    def operations(self) -> AbstractContextManager[Any]:
        """Return the context to run the model in. Only sites that are functions need it."""
        self._anchor_calls = 0
        return Operations(self._operate) if self._lookups or self._functions else nullcontext()

    def on_blocks(self, hear: Callable[[Any], None]) -> None:
        """Also call ``hear`` whenever one of the layers' blocks starts."""
        for block in set(self.layout.parts.values()) & set(self.layout.model.blocks):
            for part in callable_parts(block):
                self._hooks.before(part, hear)

    def catch_up(self, module: nn.Module, arguments: Arguments) -> None:
        """Hear the arguments of a call that had begun when the hooks were added."""
        for index, told in enumerate(self.layout.told):
            if told.module is module:
                self._on_told(index, told.names, arguments)

    def remove(self) -> None:
        self._hooks.remove()

    def _on_state(self, slot: int, site: Site, given: Any) -> None:
        self.hear("state", slot, site.value(given))

    def _on_told(self, index: int, names: tuple[str, ...], arguments: Arguments) -> None:
        self.hear("told", index, {name: arguments.get(name) for name in names})

    def _on_tokens(self, index: int, site: Site, arguments: Arguments) -> Arguments | None:
        others = self.hear("tokens", index, site.value(arguments))
        return None if others is None else {site.paths[0][0]: others}

    def _on_anchor(self, _: Any) -> None:
        self._anchor_calls += 1
        self._calls.clear()

    def _operate(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._lookups and (where := looked_up(func, args)) is not None:
            args = list(args)
            for index in self._lookups:
                others = self.hear("tokens", index, args[where])
                if others is not None:
                    args[where] = others
        result = func(*args, **kwargs)
        anchor = self.layout.anchor
        if anchor is not None and self._anchor_calls and self._anchor_calls % (anchor.call + 1) == 0:
            for slot in self._functions:
                site = self.layout.layers[slot].site
                if func == site.owner and self._calls[func] == site.call:
                    self.hear("state", slot, result)
            self._calls[func] += 1
        return result


class Pass:
    """A context that hears one forward pass, and leaves the step as soon as it has all that it wants.

    Args:
        slots: The layers whose states go to ``receive(slot, state)``.
        tokens: ``(sequences, positions)`` ids to embed, in place of the step's own.
    """

    def __init__(
        self,
        layout: Layout,
        slots: Iterable[int] = (),
        receive: Callable[[int, Tensor], Any] | None = None,
        tokens: Tensor | None = None,
    ) -> None:
        self.layout = layout
        self.slots = list(slots)
        self.receive = receive
        self.tokens = tokens
        self.ids: Tensor | None = None  # the step's own, as (sequences, positions)
        self.told: list[dict[str, Any]] = [{} for _ in layout.told]
        self._calls: Counter[tuple[Kind, int]] = Counter()
        self.due: set[tuple[Kind, int]] = {("state", slot) for slot in self.slots}
        if not self.slots:
            self.due = {("told", index) for index in range(layout.told_first)}
            if layout.tokens:
                self.due.add(("tokens", 0))

    def __enter__(self) -> Self:
        self._listener = Listener(self.layout, self.slots, self._hear)
        self._operations = self._listener.operations()
        self._operations.__enter__()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._operations.__exit__(*exception)
        self._listener.remove()

    def _hear(self, kind: Kind, index: int, value: Any) -> Tensor | None:
        call = self._calls[kind, index]
        self._calls[kind, index] += 1
        others = None
        if kind == "told":
            self.told[index] = value
        elif kind == "tokens":
            if call != self.layout.tokens[index].call:
                return None
            if index == 0:
                self.ids = self.layout.by_sequence(value)
            if self.tokens is not None:
                others = to_device(
                    self.layout.by_sequence(self.tokens).reshape(value.shape).to(value.dtype), value.device
                )
        else:
            site = self.layout.layers[index].site
            if isinstance(site.owner, nn.Module) and call != site.call:
                return None
            if self.receive is not None:
                self.receive(index, value)
        self.due.discard((kind, index))
        if not self.due:
            raise Enough
        return others
