"""Measure a model once, outside any trainer."""

from collections.abc import Iterator
from contextlib import nullcontext
from itertools import chain
from typing import Any, Unpack

import torch
from torch import Tensor, nn

from ..capture.batches import Batch, cpu_copy, fields, is_integer, main_input, map_tensors
from ..capture.calls import named_padding_token
from ..capture.internals import fabric_parts
from ..capture.models import Model, find_model
from ..capture.padding import DOCUMENT_ARGUMENTS, padding_runs
from ..capture.ranks import Ranks
from ..capture.runtime import Runtime, ranks_of
from ..functional.labels import NGRAMS
from ..functional.numerics import on_cpu
from .loaders import as_batches, reading
from .measurement import Measurement
from .options import ForwardFn, Labels, Layers, MeasureOptions, Settings
from .probe import Probe
from .report import Report


def analyze(
    model: nn.Module,
    batches: Any,
    *,
    labels: Labels = NGRAMS,
    layers: Layers | None = None,
    forward_fn: ForwardFn | None = None,
    num_tokens: int | None = None,
    fabric: Any = None,
    progress: bool = False,
    **options: Unpack[MeasureOptions],
) -> Report:
    """Measure the structure of a model's layers on any iterable of batches. The model is left as it was.

    Args:
        model: A transformers model, a plain one, or a module that holds one. It runs on its own device.
        batches: Mappings, tuples or tensors. They are all read, and kept on the CPU, before the layers run.
        labels: See :class:`StructureMonitor`, as for ``layers``, ``forward_fn`` and ``options``.
        num_tokens: Stop reading after this many positions of text.
        fabric: A Lightning Fabric whose processes all make this call and share the work. They may pass the same
            batches, or each its own part.
        progress: Show a progress bar.
    """
    settings = Settings(labels=labels, layers=layers, forward_fn=forward_fn, **options)
    if num_tokens is not None and num_tokens < 1:
        raise ValueError(f"num_tokens must be positive or None, got {num_tokens}.")
    runtime = runtime_of(model, fabric)
    found = find_model(runtime.root, settings.submodule, settings.decoder)

    data = as_batches(batches)
    # An iterator is used up, as by any function that is given one.
    source = nullcontext((None, cpu_copy(b)) for b in data) if isinstance(data, Iterator) else reading(data, given=True)
    probe = Probe(runtime, settings, lambda _: [], num_tokens)
    with source as stream:
        contents = (content if forward_fn else _padded_on_the_right(content, found, settings) for _, content in stream)
        probe.extend(runtime.ranks.pooled(map(Batch, contents)))

    from tqdm.auto import tqdm

    style = "{l_bar}{bar}| {elapsed}<{remaining}"
    with tqdm(total=1.0, bar_format=style, leave=False, disable=not progress or runtime.ranks.rank > 0) as bar:
        return Measurement(probe)(lambda share: bar.update(min(share, 1 - bar.n)))


def runtime_of(model: nn.Module, fabric: Any = None) -> Runtime:
    """Describe a model that no trainer holds. It may have been set up by Fabric."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"The model must be a torch.nn.Module, got {type(model).__name__}.")
    outer = None
    precision = nullcontext if fabric is None else fabric.strategy.precision.forward_context
    if parts := fabric_parts(model):
        outer, strategy = parts
        model, precision = model.module, strategy.precision.forward_context  # type: ignore[assignment]
    device = next(chain(model.parameters(), model.buffers()), torch.empty(0)).device
    device = getattr(
        model if outer is None else outer, "compute_device", device
    )  # FSDP1 may keep its parameters on the CPU
    ranks = Ranks() if fabric is None else ranks_of(fabric.global_rank, fabric.world_size, fabric.strategy)
    return Runtime.of(model, outer, device, ranks, precision)


@on_cpu()
def _padded_on_the_right(content: Any, model: Model, settings: Settings) -> Any:
    """Move a transformers batch's padding to the right, where every model numbers its positions as if unpadded."""
    parts = fields(content)
    ids = main_input(content)
    if model.pretrained is None or not is_integer(ids) or ids.ndim != 2 or set(DOCUMENT_ARGUMENTS) & set(parts):
        return content
    mask, pad = parts.get("attention_mask"), named_padding_token(model, settings.pad_token_id)
    if isinstance(mask, Tensor) and mask.shape == ids.shape:
        text = mask != 0
    elif pad is not None:
        text = ~padding_runs(ids.long(), pad, model.config)
    else:
        return content
    if not text.numel() or text[:, 0].all():
        return content
    order = (torch.arange(text.shape[1]) + text.byte().argmax(1, keepdim=True)) % text.shape[1]
    is_seq2seq = getattr(model.config, "is_encoder_decoder", False)
    targets = [value for name, value in parts.items() if is_seq2seq and str(name).startswith(("decoder", "labels"))]

    def moved(tensor: Tensor) -> Tensor:
        if tensor.shape != text.shape or any(tensor is target for target in targets):
            return tensor
        return (tensor.long() if is_integer(tensor) else tensor).gather(1, order)

    return map_tensors(moved, content)
