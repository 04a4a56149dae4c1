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
    """Layers with trainable weights, none of which has changed while others have."""

    layers: list[str]
    since: int
    in_optimizer: bool


class Updates:
    """Compares checksums of each layer's trainable weights from one measurement to the next."""

    def __init__(self) -> None:
        self._last_change: dict[str, tuple[int, list[int]]] = {}

    def stuck(self, step: int, runtime: Runtime, layout: Layout, optimizers: Iterable[Any]) -> Stuck | None:
        """Return the layers that should be training and are not. Call it on every rank."""
        parts = {**layout.parts, _REST: runtime.root}
        weights = {name: [p for p in part.parameters() if p.requires_grad] for name, part in parts.items()}
        sums = _checksums(weights.get(_REST, []), runtime.device)
        now = {name: [sums[id(p)] for p in own] for name, own in weights.items() if own}
        changed = {name for name in now if name not in self._last_change or self._last_change[name][1] != now[name]}
        changed = set().union(*runtime.ranks.gather(changed))  # each rank may hold other shards
        self._last_change = {name: (step, now[name]) if name in changed else self._last_change[name] for name in now}
        if _REST not in changed:  # nothing is training, as at a learning rate of 0
            return None

        rates = {
            id(p): group["lr"] for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]
        }
        idle = [name for name in now if name not in changed]
        missing = [name for name in idle if not any(id(p) in rates for p in weights[name])]
        if missing and rates.keys() & sums.keys():  # some optimisers hold flattened copies, and none of the weights
            return Stuck(missing, min(self._last_change[name][0] for name in missing), in_optimizer=False)
        idle = [name for name in idle if any(rates.get(id(p), 1) for p in weights[name])]
        idle = [name for name in idle if step - self._last_change[name][0] >= _FEWEST_STEPS]
        return Stuck(idle, min(self._last_change[name][0] for name in idle), in_optimizer=True) if idle else None


def _checksums(weights: list[nn.Parameter], device: torch.device) -> dict[int, int]:
    """Add up the bits of this rank's part of each weight, so that the smallest change shows."""
    sums = []
    for weight in weights:
        local: Any = getattr(weight, "ds_tensor", weight)  # ZeRO-3's shard
        shard: Tensor = (local.to_local() if hasattr(local, "to_local") else local).detach()
        integers = _INTEGERS[shard.element_size()]
        sums.append(shard.view(integers).sum(dtype=integers).to(device, torch.int64))
    return dict(zip(map(id, weights), torch.stack(sums).tolist(), strict=True)) if sums else {}
