"""Which layers' weights the optimiser changes."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..capture.layout import Layout
from ..capture.runtime import Runtime

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_FEWEST_STEPS = 8  # in which a layer got no gradient, since LayerDrop may skip it in a few
_REST = ""  # stands for all the other weights


class Stuck(NamedTuple):
    """Layers with trainable weights, none of which has changed."""

    layers: list[str]
    since: int
    in_optimizer: bool


class Updates:
    """Compares checksums of each layer's trainable weights from one measurement to the next."""

    def __init__(self) -> None:
        self._last_change: dict[str, tuple[int, list[int]]] = {}
        self._paused: set[str] = set()  # by a learning rate of 0

    def stuck(self, step: int, runtime: Runtime, layout: Layout, optimizers: Iterable[Any]) -> Stuck | None:
        """Return the layers that should be training and are not. Call it on every rank."""
        parts = {**layout.parts, _REST: runtime.root}
        weights = {name: [p for p in part.parameters() if p.requires_grad] for name, part in parts.items()}
        sums = _checksums(weights.get(_REST, []), runtime.device)
        now = {name: [sums[id(p)] for p in own] for name, own in weights.items() if own}
        changed = {name for name in now if name not in self._last_change or self._last_change[name][1] != now[name]}
        changed = set().union(*runtime.ranks.gather(changed))  # each rank may hold other shards
        held = [(p, group["lr"]) for one in optimizers for group in one.param_groups for p in group["params"]]
        rates = {id(p): rate for p, rate in held}
        # A rate that was 0 at the last measurement may have stayed so until now.
        was_paused, self._paused = self._paused, {n for n in now if not any(rates.get(id(p), 1) for p in weights[n])}
        fresh = changed | was_paused | self._paused
        self._last_change = {name: (step, now[name]) if name in fresh else self._last_change[name] for name in now}

        idle = [name for name in now if name not in changed and name != _REST]
        long_idle = [name for name in idle if step - self._last_change[name][0] >= _FEWEST_STEPS]
        holds_weights = bool(rates.keys() & sums.keys())  # some optimisers hold only flattened copies of them
        if _REST not in changed:  # nothing is training, which is no fault at a rate of 0 or while a scaler skips steps
            is_of_another_model = not holds_weights and any(rate and p.ndim > 1 for p, rate in held)
            return self._stuck(long_idle, in_optimizer=False) if is_of_another_model else None
        missing = [name for name in idle if not any(id(p) in rates for p in weights[name])]
        if missing and holds_weights:
            return self._stuck(missing, in_optimizer=False)
        return self._stuck(long_idle, in_optimizer=True)

    def _stuck(self, layers: list[str], in_optimizer: bool) -> Stuck | None:
        return Stuck(layers, min(self._last_change[name][0] for name in layers), in_optimizer) if layers else None


def _checksums(weights: list[nn.Parameter], device: torch.device) -> dict[int, int]:
    """Add up the bits of this rank's part of each weight, so that the smallest change shows."""
    sums = []
    for weight in weights:
        local: Any = getattr(weight, "ds_tensor", weight)  # ZeRO-3's shard
        shard: Tensor = (local.to_local() if hasattr(local, "to_local") else local).detach()
        integers = _INTEGERS[shard.element_size()]
        sums.append(shard.view(integers).sum(dtype=integers).to(device))
    return dict(zip(map(id, weights), torch.stack(sums).tolist(), strict=True)) if sums else {}
