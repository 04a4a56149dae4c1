"""Tell which of a traced step's embedding lookups is that of the tokens."""

import torch
from torch import Tensor, nn

from .batches import Batch, main_input
from .lineage import Seen
from .models import Model
from .tracing import Lookup, Trace
from .windows import find_window

_FEW_ROWS = 8  # a table no larger holds segments or classes, if the model has another


def first_state(trace: Trace) -> Seen | None:
    """Return the earliest hidden state that a trace saw."""
    entries = [entry.seen for entry in trace.entries]
    named = [seen for calls in trace.named.values() for seen in calls]
    return next(iter(trace.returned or entries or named), trace.last)


def token_lookup(trace: Trace, batch: Batch) -> Lookup | None:
    """Of the lookups that the first state comes from, return that of the tokens, and not of positions or segments."""
    state = first_state(trace)
    if state is None:
        return None
    count = state.shape[:-1].numel()
    main = main_input(batch.content)
    ranked = []
    for index in sorted(state.lookups):
        lookup = trace.lookups[index]
        ids = torch.atleast_2d(lookup.ids)
        if ids.ndim != 2 or (lookup.ids.ndim == 1 and ids.numel() != count):
            continue
        window, counts = find_window(batch.content, ids, False), _counts_upwards(ids)
        is_main = window is not None and window.source(batch.content) is main
        if window is not None or not counts:
            ranked.append(
                (
                    (ids.numel() == count, is_main, not counts, lookup.rows > _FEW_ROWS, bool(window), lookup.rows),
                    lookup,
                )
            )
    declared = [lookup for _, lookup in ranked if lookup.site.owner in _input_embeddings(trace.model)]
    return declared[0] if declared else max(ranked, key=lambda pair: pair[0], default=(0, None))[1]


def _input_embeddings(model: Model) -> list[nn.Module]:
    try:
        return list(model.pretrained.get_input_embeddings().modules())
    except (AttributeError, NotImplementedError):
        return []


def _counts_upwards(ids: Tensor) -> bool:
    steps = [ids.diff(dim=axis) for axis in range(ids.ndim)]
    return any(2 * (step == 1).sum() > step.count_nonzero() > 1 for step in steps)
