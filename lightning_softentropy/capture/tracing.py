"""Watch one step, up to the head: which lookups and blocks run, and which state the head reads."""

from collections import Counter
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from .batches import is_integer
from .hooks import Arguments, Hooks, Operations, Path, is_state, leaves, looked_up
from .layout import LOOKUP, Site
from .lineage import MIXING, Descent, Lineage, Seen, State
from .models import CONTAINERS, Model, callable_parts, has_forward, is_table, unwrapped, vocabulary_projections
from .runtime import Enough, Step


class Lookup(NamedTuple):
    """A call of an embedding."""

    site: Site
    ids: Tensor
    rows: int  # of its table


class Entry(NamedTuple):
    """The state that enters a block."""

    seen: Seen
    second: Path | None  # another tensor of its shape that the block before handed on
    lookups_before: int


class Trace:
    """A context that watches a step. It leaves the step before the head runs, once all ``named`` modules have."""

    def __init__(self, model: Model, step: Step, named: list[nn.Module]) -> None:
        self.model = model
        self.step = step
        self.lookups: list[Lookup] = []
        self.entries: list[Entry] = []
        self.last: Seen | None = None
        self.last_norm: nn.Module | None = None  # that must yet be applied to it
        self.anchor: Site | None = None  # the output of the latest block
        self.named: dict[nn.Module, list[Seen]] = {module: [] for module in named}
        self.returned: list[Seen] = []  # the states in the result of the step or of the backbone
        self.path: dict[nn.Module, Arguments] = {}  # the calls around the first layer, outermost first
        self.block_calls: dict[nn.Module, Arguments] = {}
        self.first_block_calls = 0
        self.calls: Counter[Any] = Counter()
        self.unchained = False  # whether a block read an embedding, and not the block before it

        self._parts = {part: block for block in reversed(model.blocks) for part in callable_parts(block)}
        self._heads = vocabulary_projections(model.root)
        self._lineage = Lineage()
        self._open: list[tuple[nn.Module, Arguments, int]] = []  # each call under way, with its number
        self._sealed: nn.Module | None = None  # the block, table or linear layer whose inside is passed over
        self.blocks_run: list[nn.Module] = []
        self._since_anchor: Counter[Any] = Counter()
        self._conditioning: set[frozenset[int]] = set()  # the lookups behind the first block's other inputs
        self._latest: State | None = None  # that a module handed over
        self._read: State | None = None  # the first that a matrix has read since the latest block
        self._finished = False
        self._in_hook = False
        self._hooks = Hooks()
        self._operations = Operations(self._operate)

    def __enter__(self) -> Self:
        modules = [module for module in self.model.root.modules() if not isinstance(module, torch.jit.ScriptModule)]
        for module in filter(has_forward, [*modules, self.step]):
            self._hooks.before(module, partial(self._hooked, self._enter, module))
            self._hooks.after(module, partial(self._hooked, self._leave, module))
        self._operations.__enter__()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._operations.__exit__(*exception)
        self._hooks.remove()
        if not self._finished:
            self._take_last(self._read or self._latest)

    def _hooked(self, method: Any, module: nn.Module, value: Any) -> Any:
        self._in_hook = True  # so that the tracing is not itself traced
        try:
            return method(module, value)
        finally:
            self._in_hook = False

    # Modules

    def _enter(self, module: nn.Module, arguments: Arguments) -> Arguments | None:
        call = self.calls[module]
        self.calls[module] += not self._finished or module in self.named
        self._open.append((module, arguments, call))
        if self._sealed is not None or self._finished:
            return None
        if module in self._parts:
            self._sealed = module
            self._enter_block(module, arguments, call)
        elif is_table(module):
            self._sealed = module
        elif self.entries:
            self._hand_over(Site(module, False, (), call), arguments)
            if _multiplies(unwrapped(module)):
                self._sealed = module
                self._meet_linear(module, arguments)
        if module is self.model.backbone and not self.model.blocks:
            return {"output_hidden_states": True, "return_dict": True}
        return None

    def _leave(self, module: nn.Module, output: Any) -> None:
        while self._open[-1][0] is not module:  # the model caught an exception
            self._open.pop()
        self._note_path(module in self.named or module is self.model.backbone)
        _, arguments, call = self._open.pop()
        site = Site(module, True, (), call)
        if is_table(module) and not self._finished:
            self._leave_table(module, arguments, call, output)
        if module is self._sealed:
            self._sealed = None
            if module in self._parts and not self._finished:
                self._leave_block(site, output)
            elif not is_table(module):
                self._leave_linear(site, arguments, output)
        elif self._sealed is None and self.entries and not self._finished:
            self._leave_norm(module, output)
            self._hand_over(site, output)
        if module in self.named:
            self.named[module] += self._states(site, output)[:1]
        if module is self.step and self.step.returns_states:
            self._take_result(site, output)
        elif module is self.model.backbone and not self._finished:
            self._leave_backbone(site, output)
        self._stop_if_done()

    def _states(self, site: Site, value: Any) -> list[Seen]:
        return [
            Seen(site._replace(paths=(path,)), tensor.shape, self._lineage[tensor].lookups)
            for path, tensor in leaves(value).items()
            if is_state(tensor)
        ]

    def _note_path(self, at_layer: bool) -> None:
        if at_layer and not self.path:
            self.path = {module: arguments for module, arguments, _ in self._open if module not in self._parts}

    def _leave_table(self, table: nn.Module, arguments: Arguments, call: int, output: Any) -> None:
        key, ids = next(iter(arguments.items()), (0, None))
        if ids is not None and is_integer(ids) and is_state(output) and output.shape[:-1] == ids.shape:
            self._note_lookup(Site(table, False, ((key,),), call), ids, getattr(table, "num_embeddings", 0), output)

    def _note_lookup(self, site: Site, ids: Tensor, rows: int, output: Tensor) -> None:
        self._lineage[output] = Descent(frozenset([len(self.lookups)]))
        self.lookups.append(Lookup(site, ids.detach().to("cpu", copy=True).long(), rows))

    def _enter_block(self, part: nn.Module, arguments: Arguments, call: int) -> None:
        block = self._parts[part]
        continues = bool(self.entries) and self.blocks_run[-1] is block and part is not self.entries[-1].seen.site.owner
        states = {path: tensor for path, tensor in leaves(arguments).items() if is_state(tensor)}
        if states and not continues:
            self._add_entry(Site(part, False, (), call), states)
        self.block_calls.setdefault(part, arguments)
        if len(self.entries) <= 1:
            self.first_block_calls = len(self.block_calls)

    def _add_entry(self, site: Site, states: dict[Path, Tensor]) -> None:
        descents = {path: self._lineage[tensor] for path, tensor in states.items()}
        derived = [path for path, descent in descents.items() if descent != Descent() and states[path].ndim <= 3]
        if not self.entries:  # a block may take its conditioning first, which has fewer positions or fewer sources
            derived.sort(key=lambda path: (states[path].shape[:-1].numel(), len(descents[path].lookups)), reverse=True)
            self._conditioning = {descents[path].lookups for path in derived[1:]} - {
                descents[p].lookups for p in derived[:1]
            }
        derived = [path for path in derived if descents[path].state or descents[path].lookups not in self._conditioning]
        path = derived[0] if derived and self.model.pretrained is None else next(iter(states))
        descent = descents[path]
        if self.entries and descent.state is None and (site.call or descent.lookups):
            self.unchained = not site.call  # otherwise the step has begun another forward pass
            self.calls[site.owner] -= 1
            self._finish(self._read or self._latest)
            return
        alike = [other for other in derived if other != path and states[other].shape == states[path].shape]
        handed_on = [other for other in alike if self._is_latest_output(descents[other].state, descent.state)]
        self._note_path(True)
        seen = Seen(site._replace(paths=(path,)), states[path].shape, descent.lookups)
        self.entries.append(Entry(seen, handed_on[0] if handed_on else None, len(self.lookups)))
        self.blocks_run.append(self._parts[site.owner])
        self._read = None

    def _is_latest_output(self, state: State | None, other: State | None) -> bool:
        """Whether a state is one that the latest block returned, and is not ``other``."""
        return state is not None and state is not other and state.source.site._replace(paths=()) == self.anchor

    def _leave_block(self, site: Site, output: Any) -> None:
        if not self.entries:
            return
        self.anchor, self._since_anchor = site, Counter()
        for path, tensor in reversed(leaves(output).items()):
            if is_state(tensor):
                lookups = self._lineage[tensor].lookups | self.entries[-1].seen.lookups
                state = State(Seen(site._replace(paths=(path,)), tensor.shape, lookups))
                self._lineage[tensor] = Descent(lookups, state)
                if self._is_whole(tensor):
                    self._latest = state

    def _is_whole(self, tensor: Tensor) -> bool:
        """Whether a tensor has a vector for each position that the latest block read."""
        return is_state(tensor) and tensor.shape[:-1].numel() == self.entries[-1].seen.shape[:-1].numel()

    def _hand_over(self, site: Site, value: Any) -> None:
        if isinstance(site.owner, CONTAINERS):  # checkpoint_sequential calls their parts directly
            return
        for path, tensor in reversed(leaves(value).items()):
            lookups, state = self._lineage[tensor]
            if state is not None and state.behind is None and self._is_whole(tensor):
                state.handovers.append(Seen(site._replace(paths=(path,)), tensor.shape, lookups))
                self._latest = state

    def _leave_backbone(self, site: Site, output: Any) -> None:
        states = self._states(site, output)
        if states:
            listed = [seen for seen in states if seen.site.paths[0][:1] == ("hidden_states",)]
            if not self.model.blocks:
                self.returned = [*listed[:-1], states[0]]
            self.last, self._finished = states[0], True

    def _take_result(self, site: Site, output: Any) -> None:
        side = "decoder_" if self.model.decoder else "encoder_"
        keys = [key for key in ("hidden_states", f"{side}hidden_states") if isinstance(output, dict) and key in output]
        states = self._states(site, output)
        if keys:
            states = [seen for seen in states if seen.site.paths[0][0] == keys[0]]
        # Logits are no hidden states: where there are blocks, only a list or a run of like tensors overrules them.
        alike = len(states) > 1 and len({seen.shape for seen in states}) == 1
        listed = bool(keys) or isinstance(output, list) or (isinstance(output, tuple) and alike)
        if listed or (isinstance(output, Tensor | tuple) and not self.entries and self.last is None):
            self.returned = states

    # Operations

    def _operate(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._in_hook or (self._finished and not self.step.returns_states):
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        operands = list(leaves((args, kwargs)).values())
        outside = self._sealed is None and bool(self.entries) and not self._finished
        if outside and (name in MIXING or "loss" in name or "entropy" in name):
            rows = {lookup.rows for lookup in self.lookups} - {self.entries[-1].seen.shape[-1]}
            scores_tokens = any(tensor.ndim == 2 and rows & set(tensor.shape) for tensor in operands[1:])
            self._meet_matrix(operands, scores_tokens or name not in MIXING, may_be_head=False)
        result = func(*args, **kwargs)

        in_table = bool(self._open) and is_table(self._open[-1][0])
        if not in_table and (where := looked_up(func, args)) is not None:
            size = result.shape[-1] if func is nn.functional.one_hot else len(args[1 - where])
            self._note_lookup(Site(LOOKUP, False, ((),), self.calls[LOOKUP]), args[where], size, result)
            self.calls[LOOKUP] += 1
            return result
        for tensor in self._lineage.follow(name, operands, result):
            lookups, state = self._lineage[tensor]
            if outside and state is not None and tensor is result and self._is_whole(tensor):
                site = Site(func, True, ((),), self._since_anchor[func])
                self._lineage[tensor] = Descent(lookups, State(Seen(site, tensor.shape, lookups), behind=state.behind))
        self._since_anchor[func] += 1
        return result

    # The head

    def _meet_linear(self, module: nn.Module, arguments: Arguments) -> None:
        """A gate, an adapter or a value head may come first. The head is what scores the tokens, if anything does."""
        linear = unwrapped(module)
        outside = [m for m, _, _ in self._open if not any(block in m.modules() for block in self.model.blocks)]
        scores_tokens = any(head in around.modules() for head in self._heads for around in outside)
        width = self.entries[-1].seen.shape[-1]
        classifies = not self._heads and getattr(linear, "out_features", 0) not in (1, width)
        self._meet_matrix(arguments, scores_tokens, classifies or not self.lookups)

    def _meet_matrix(self, operands: Any, scores_tokens: bool, may_be_head: bool) -> None:
        """A matrix outside the blocks is about to read something. It is the head unless more blocks may follow."""
        state = self._lineage.state_among(operands)
        if state is None or any(module is self.model.backbone for module, _, _ in self._open):
            return
        state = state.behind or state
        self._read = self._read or state
        all_ran = self.model.blocks[-1] in self.blocks_run
        is_only_head = sum(not self.calls[head] for head in self._heads) <= (self._open[-1][0] not in self._heads)
        if (scores_tokens and (all_ran or is_only_head)) or (may_be_head and all_ran):
            self._finish(state)

    def _leave_linear(self, site: Site, arguments: Arguments, output: Any) -> None:
        """If the head comes to read what a linear layer made, that layer was the start of the head."""
        state = self._lineage.state_among(arguments)
        if state is not None and is_state(output):
            lookups = self._lineage[output].lookups
            self._lineage[output] = Descent(lookups, State(state.source, behind=state.behind or state))

    def _leave_norm(self, module: nn.Module, output: Any) -> None:
        """A final norm that is given only some positions, as before a chunked head, is ours to apply to all."""
        if "norm" in type(module).__name__.lower() and is_state(output) and not self._is_whole(output):
            lookups, state = self._lineage[output]
            if state is not None and state.behind is None and state.norm is None:
                self._lineage[output] = Descent(lookups, replace(state, norm=module))

    def _finish(self, state: State | None) -> None:
        self._take_last(state)
        self._finished = True
        self._stop_if_done()

    def _take_last(self, state: State | None) -> None:
        """Choose where to hook a state. A module after the blocks is best: it runs even if a block is skipped."""
        if state is not None:
            unflattened = [seen for seen in state.handovers if len(seen.shape) >= len(state.source.shape)]
            self.last, self.last_norm = next(iter(unflattened), state.source), state.norm

    def _stop_if_done(self) -> None:
        has_no_head = not self.model.blocks and self.model.backbone is None and bool(self.named)
        if (self._finished or has_no_head) and all(self.named.values()) and not self.step.returns_states:
            raise Enough


def _multiplies(module: nn.Module) -> bool:
    has_matrix = any(parameter.ndim >= 2 for parameter in module.parameters(recurse=False))
    return isinstance(module, nn.Linear) or (has_matrix and next(module.children(), None) is None)
