"""Learn a model's layout: trace the user's step on a few sequences, and test what the trace leaves open."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from .batches import Batch, describe, is_integer, main_input, tensors
from .hooks import Arguments, Hooks, Path, parameter_names, pick
from .layout import Layer, Layers, Layout, Site, Told, places, requested
from .lineage import Seen
from .listener import Pass
from .lookups import first_state, token_lookup
from .models import Model, unwrapped
from .padding import DOCUMENT_ARGUMENTS, has_fixed_meaning, mask_arguments, per_position, possible_masks
from .runtime import Runtime, Step, out_of_memory
from .tracing import Lookup, Trace
from .windows import find_window

_log = logging.getLogger("lightning.pytorch.softentropy")


class ModelNotRun(ValueError):
    """No step got as far as the model's layers."""


def discover(
    runtime: Runtime,
    model: Model,
    steps: Sequence[Step],
    batch: Batch,
    layers: Layers | None,
    number: int = 0,
    advice: str = "Say how to run it with forward_fn=lambda module, batch: ...",
) -> tuple[Step, Layout]:
    """Return the first step that runs the model on a batch, with the layout. All ranks give the same batch."""
    indexes, named = requested(model, layers)
    if indexes != [] and not model.blocks and model.backbone is None and not steps[0].returns_states:
        raise ValueError(model.problem)
    failures: dict[str, Exception] = {}
    on_a_part: tuple[Step, Layout] | None = None  # a step that may only draw samples, from the start of the batch
    for step in steps:
        if on_a_part is not None and step.enters:
            break
        found = _try_step(runtime, model, step, batch, number, list(named.values()), failures)
        if found is None:
            continue
        layout = found.layout(indexes, named)
        if step.time_first not in (None, (layout.window or layout).time_first):
            continue
        if failures and step.enters and not step.returns_states:
            _log.info(f"The model is called with the batch's fields, since its step failed on the probe: {failures}")
        if found.reads_much_of_the_batch():
            return step, layout
        on_a_part = on_a_part or (step, layout)
    if on_a_part is not None:
        return on_a_part
    raise _not_run(model, steps, batch, failures, advice) from next(iter(failures.values()), None)


def _try_step(
    runtime: Runtime,
    model: Model,
    step: Step,
    batch: Batch,
    number: int,
    named: list[nn.Module],
    failures: dict[str, Exception],
) -> "_Discovery | None":
    for sample in _samples(batch, model):
        trace = Trace(model, step, named)
        try:
            with runtime.isolated() as snapshot:
                runtime.run(step, sample, number, trace)
        except Exception as error:
            if out_of_memory(error):
                raise
            failures[step.name] = error
            continue
        runtime.has_collectives = snapshot.watcher.saw_collective
        lookup = token_lookup(trace, sample)
        too_few = sample is not batch and model.pretrained is None and lookup and min(lookup.ids.shape) < 2
        if first_state(trace) is not None and not too_few:
            return _Discovery(runtime, trace, sample, number, lookup)
    return None


def _not_run(
    model: Model, steps: Sequence[Step], batch: Batch, failures: dict[str, Exception], advice: str
) -> ModelNotRun:
    lines = [f"Could not run {type(unwrapped(model.module)).__name__} on a batch that holds {describe(batch.content)}."]
    for step in steps:
        error = failures.get(step.name)
        lines.append(f"{step.name}: {type(error).__name__}: {error}" if error else f"{step.name}: it calls no layer")
    return ModelNotRun("\n".join([*lines, advice if failures else model.problem]))


def _samples(batch: Batch, model: Model) -> list[Batch]:
    """Return the start of a batch, which is quick to trace and is not square, and then the whole in case that fails."""
    rows = 1 if model.pretrained is not None else 3
    size = next((len(tensor) for tensor in tensors(batch.content) if tensor.ndim >= 2), 0)
    return [batch.rows(slice(0, rows), size, 0), batch] if size > rows else [batch]


class _Discovery:
    """Turns a trace into a layout."""

    def __init__(self, runtime: Runtime, trace: Trace, batch: Batch, number: int, lookup: Lookup | None) -> None:
        self.runtime = runtime
        self.trace = trace
        self.model = trace.model
        self.batch = batch
        self.number = number
        self.lookup = lookup

    def layout(self, indexes: list[int] | None, named: dict[str, nn.Module]) -> Layout:
        trace = self.trace
        states = self._states()
        chosen = self._chosen(states, indexes, named)
        # The experiments watch the deepest state as well, since only there have all positions had their say.
        watched = [*chosen.values(), *states[-1:]]
        layers = [Layer("", self._counted(seen.site), seen.shape[-1]) for seen in watched]
        layout = Layout(self.model, layers, self._token_sites(), [], anchor=trace.anchor)
        ids = self.lookup.ids if self.lookup is not None else self._tokens_of_batch(layout, watched[0])
        flipped = [False] * len(watched)
        if ids is not None:
            layout.time_first, flipped = self._axes(layout, ids, watched)
            ids = layout.by_sequence(ids)
            layout.window = find_window(self.batch.content, ids, layout.time_first)
        layout.layers = [
            layer._replace(name=name, time_first=layout.time_first != flip, is_last=seen is trace.last)
            for (name, seen), layer, flip in zip(chosen.items(), layers, flipped, strict=False)
        ]
        layout.layers = [layer._replace(norm=trace.last_norm) if layer.is_last else layer for layer in layout.layers]
        layout.told, layout.told_first = self._told(
            None if ids is None else ids.shape, (layout.window or layout).time_first
        )
        if self.lookup is not None and isinstance(self.lookup.site.owner, nn.Module):
            layout.parts["0"] = self.lookup.site.owner
        layout.parts |= {str(place): block for place, block in enumerate(trace.blocks_run, start=1)}
        if self.lookup is not None:
            layout.padding_idx = getattr(self.lookup.site.owner, "padding_idx", None)
            before = trace.lookups[: trace.entries[0].lookups_before] if trace.entries else trace.lookups
            calls = [other.site.call for other in before if other.site.owner is self.lookup.site.owner]
            layout.later_lookups = max(calls, default=0) - self.lookup.site.call
        return layout

    def reads_much_of_the_batch(self) -> bool:
        sizes = [tensor.numel() for tensor in tensors(self.batch.content) if is_integer(tensor) and tensor.ndim == 2]
        return self.lookup is None or 3 * self.lookup.ids.numel() > min(sizes[:1], default=0)

    def _counted(self, site: Site) -> Site:
        return site._replace(calls=max(self.trace.calls[site.owner], site.call + 1))

    def _token_sites(self) -> list[Site]:
        if self.lookup is None:
            return []
        same = [other for other in self.trace.lookups if torch.equal(other.ids, self.lookup.ids)]
        return list(dict.fromkeys(other.site for other in [self.lookup, *same]))

    def _states(self) -> list[Seen]:
        """Return the model's hidden states, from the embeddings to the last."""
        trace = self.trace
        if trace.returned:
            return trace.returned
        if trace.unchained:
            raise ValueError(
                f"The blocks of {type(self.model.root).__name__} do not form one chain: some read an embedding, and "
                "not the block before. Pick one stack with submodule=, or name modules with layers=."
            )
        if not trace.entries or trace.last is None:
            return []
        states = [entry.seen for entry in trace.entries]
        if self._blocks_add_their_inputs():
            for index, entry in enumerate(trace.entries):
                if entry.second is not None:
                    site = entry.seen.site._replace(paths=(*entry.seen.site.paths, entry.second))
                    states[index] = entry.seen._replace(site=site)
        return [*states, trace.last]

    def _chosen(self, states: list[Seen], indexes: list[int] | None, named: dict[str, nn.Module]) -> dict[str, Seen]:
        if indexes != [] and not states:
            raise ValueError(self.model.problem)
        chosen = {str(place): states[place] for place in places(indexes, len(states))}
        for name, module in named.items():
            calls = self.trace.named[module]
            if not calls:
                raise ValueError(f"Layer {name} gave no tensor of vectors in a forward pass. Choose other layers=.")
            for number, seen in enumerate(calls, start=1):
                chosen[name if len(calls) == 1 else f"{name}#{number}"] = seen
        return chosen

    def _tokens_of_batch(self, layout: Layout, state: Seen) -> Tensor | None:
        """With no embedding to watch, the batch's ids are the tokens if they have the shape of the states."""
        ids = main_input(self.batch.content)
        if ids is None or not is_integer(ids) or ids.ndim != 2:
            return None
        one_short = state.shape[:2] == (len(ids), ids.shape[1] - 1) and self.trace.step.returns_states
        layout.batch_tokens = int(one_short)
        return ids[:, :-1] if one_short else ids

    def _told(self, shape: torch.Size | None, time_first: bool) -> tuple[list[Told], int]:
        """Return the modules that are told of padding or documents, and how many run before the second block."""
        trace, model = self.trace, self.model
        first = first_state(trace)
        if trace.entries and first is not None and first.lookups and not first.lookups & trace.entries[0].seen.lookups:
            return [], 0  # the states that forward_fn returns are those of another sequence than the blocks'
        if model.backbone is not None and model.backbone in trace.path:
            return [Told(model.backbone, ("attention_mask", *DOCUMENT_ARGUMENTS))], 1

        def among(calls: list[tuple[nn.Module, Arguments]]) -> list[Told]:
            found = [_told_of(module, arguments, shape, time_first) for module, arguments in calls]
            return [told for told in found if told.names]

        blocks = list(trace.block_calls.items())
        around = among([(module, arguments) for module, arguments in trace.path.items() if module in model.scope])
        early = [*around, *among(blocks[: trace.first_block_calls])]
        if any(mask_arguments(told.names) for told in around):
            return early, len(early)
        return [*early, *among(blocks[trace.first_block_calls :])], len(early)  # training may skip the first block

    # Experiments

    def _run(self, layout: Layout, tokens: Tensor | None = None, swap: Site | None = None) -> list[Tensor]:
        """Return the layout's states on the CPU, with other tokens, or with two inputs of a block exchanged."""
        states: dict[int, Tensor] = {}

        def receive(slot: int, state: Any) -> None:
            state = state.full_tensor() if hasattr(state, "full_tensor") else state
            states[slot] = state.to("cpu", torch.float32, copy=True)

        with self.runtime.isolated(), ExitStack() as stack:
            if swap is not None:
                hooks = Hooks()
                stack.callback(hooks.remove)
                hooks.before(swap.owner, lambda arguments: _swapped(arguments, *swap.paths))
            heard = Pass(layout, range(len(layout.layers)), receive, tokens)
            self.runtime.run(self.trace.step, self.batch, self.number, heard)
        return [states[slot] for slot in sorted(states)]

    def _blocks_add_their_inputs(self) -> bool:
        """Whether blocks that take two states only use their sum: exchanging the two then changes nothing."""
        entry = next((entry for entry in self.trace.entries if entry.second is not None), None)
        last = self.trace.last
        if entry is None or entry.second is None or last is None:
            return False
        layout = Layout(self.model, [Layer("", last.site, last.shape[-1])], [], [], anchor=self.trace.anchor)
        swap = entry.seen.site._replace(paths=(*entry.seen.site.paths, entry.second))
        (usual,), (swapped,) = self._run(layout), self._run(layout, swap=swap)
        return bool((usual - swapped).norm() <= 0.03 * usual.norm())  # a cast to half precision may round

    def _axes(self, layout: Layout, ids: Tensor, watched: list[Seen]) -> tuple[bool, list[bool]]:
        """Return whether the ids are time-first, and which states lie the other way round from the ids.

        Shapes decide where they can. Otherwise the tokens at index 0 of an axis are changed: only along time does
        that reach the other indexes, and far more than any routing across the batch does.
        """
        shape = torch.atleast_2d(ids).shape
        flipped = [seen.shape[:2] != shape and seen.shape[:2] == shape[::-1] for seen in watched]
        if self.model.pretrained is not None or self.lookup is None:  # transformers takes its ids batch first
            given = self.trace.path.get(self.model.backbone, {}).get("input_ids")  # type: ignore[arg-type]
            return isinstance(given, Tensor) and given.shape != shape and given.shape == shape[::-1], flipped
        if 1 in shape:
            return shape[0] > 1, flipped
        usual = self._run(layout)
        if any(state.shape[:-1].numel() != ids.numel() for state in usual):
            return False, flipped

        def changes(axis: int) -> list[Tensor]:
            changed = ids.clone()
            first = changed.select(axis, 0)
            first.copy_(torch.where(first == ids.max(), ids.min(), ids.max()))
            states = self._run(layout, tokens=changed)
            return [(new - old).norm(dim=-1).nan_to_num() for new, old in zip(states, usual, strict=True)]

        def as_ids(change: Tensor, flip: bool) -> Tensor:
            return change.reshape(shape[::-1]).T if flip else change.reshape(shape)

        first_row = changes(0)
        for slot, change in enumerate(first_row):
            if change.ndim == 1 or shape[0] == shape[1]:
                flipped[slot] = bool(as_ids(change, True)[0].sum() > as_ids(change, False)[0].sum())
        along_first = as_ids(first_row[-1], flipped[-1])[1:].mean()
        if along_first == 0:
            return False, flipped
        return bool(along_first > 20 * as_ids(changes(1)[-1], flipped[-1])[:, 1:].mean()), flipped


def _told_of(module: nn.Module, arguments: Arguments, shape: torch.Size | None, time_first: bool) -> Told:
    """Return a module's arguments about padding or documents. One that held no mask of sequences is passed over."""
    names = dict.fromkeys([*parameter_names(module), *map(str, arguments)])
    is_torchs = type(unwrapped(module)).__module__.startswith("torch.nn")  # whose other masks are (seq, seq)
    masks, turned = [], []
    for name in [*mask_arguments(names), *possible_masks(names)]:
        value = arguments.get(name)
        is_turned = time_first and not has_fixed_meaning(name)
        if isinstance(value, Tensor) and shape is not None:
            if value.ndim > 1 and per_position(value, shape, is_turned) is None:
                continue
            if shape[0] != shape[1]:
                is_turned = value.shape == shape[::-1]
        if has_fixed_meaning(name) or not is_torchs:
            masks.append(name)
            turned += [name] if is_turned else []
    return Told(module, (*masks, *(name for name in DOCUMENT_ARGUMENTS if name in names)), tuple(turned))


def _swapped(arguments: Arguments, first: Path, second: Path) -> Arguments | None:
    one, other = pick(arguments, first), pick(arguments, second)
    if one is None or other is None:
        return None
    return _put(_put(arguments, first, other.to(one.dtype)), second, one.to(other.dtype))


def _put(value: Any, path: Path, new: Any) -> Any:
    if not path:
        return new
    if isinstance(value, dict):
        return value | {path[0]: _put(value[path[0]], path[1:], new)}
    return tuple(_put(item, path[1:], new) if index == path[0] else item for index, item in enumerate(value))
