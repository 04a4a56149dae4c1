"""Measure a model once, outside any trainer."""

from contextlib import nullcontext
from itertools import chain
from typing import Any, Unpack

import torch
from torch import nn

from ..functional.labels import NGRAMS
from .batches import cpu_copy, fingerprint
from .host import Host
from .isolation import private_randomness
from .loaders import as_batches, read_privately, take_turns
from .measurement import Measurement
from .options import ForwardFn, Labels, Layers, MeasureOptions, Settings
from .probe import empty_probe, take
from .report import Report
from .runner import Runner


@torch.inference_mode(False)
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
        batches: Mappings, tuples or tensors. They are all read, and kept on the CPU, before the model runs.
        labels: See :class:`~lightning_softentropy.probing.options.Settings`, as for ``layers``, ``forward_fn`` and
            ``options``.
        num_tokens: Stop reading after this many positions of text.
        fabric: A Lightning Fabric whose processes all make this call and share the work. They may pass the same
            batches, or each its own part.
        progress: Show a progress bar.
    """
    settings = Settings(labels=labels, layers=layers, forward_fn=forward_fn, **options)
    if num_tokens is not None and num_tokens < 1:
        raise ValueError(f"num_tokens must be positive or None, got {num_tokens}.")
    if not isinstance(model, nn.Module):
        raise TypeError(f"The model must be a torch.nn.Module, got {type(model).__name__}.")
    host = _host(model, fabric)

    with private_randomness(host.device, settings.seed):
        data = as_batches(batches)
        stream = read_privately(data) or iter(data)
        head = [cpu_copy(batch) for _, batch in zip(range(1), stream, strict=False)]
        first = [batch for rank_head in host.gather(head) for batch in rank_head]
        if not first:
            raise empty_probe()
        runner = Runner(host, settings, first[0])
        taken, _ = take(chain(head, stream), runner.reader, num_tokens)
    if host.world_size > 1 and len(set(host.gather(fingerprint(taken)))) > 1:
        taken, _ = take(take_turns([iter(part) for part in host.gather(taken)]), runner.reader, num_tokens)

    from tqdm.auto import tqdm

    style = "{l_bar}{bar}| {elapsed}<{remaining}"
    with tqdm(total=1.0, bar_format=style, leave=False, disable=not progress or host.rank > 0) as bar:
        return Measurement(runner, taken)(lambda share: bar.update(min(share, 1 - bar.n)), by_label=True)


def _host(model: nn.Module, fabric: Any) -> Host:
    wrapper = None
    precision = nullcontext if fabric is None else fabric.strategy.precision.forward_context
    if type(model).__name__ == "_FabricModule":
        wrapper, precision, model = model._forward_module, model._strategy.precision.forward_context, model.module  # type: ignore[union-attr, assignment]
    if isinstance(model, nn.parallel.DistributedDataParallel):  # whose forward would wait for the other ranks
        model = model.module
    device = next(chain(model.parameters(), model.buffers()), torch.empty(0)).device
    rank, size = (0, 1) if fabric is None else (fabric.global_rank, fabric.world_size)
    return Host.of(model, device, rank, size, precision, wrapper, None if fabric is None else fabric.strategy)
