"""Metrics for labels that are not known ahead."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..functional.assignments import cosine_tiles, flatten_positions, joined_tiles
from ..functional.labels import IGNORE, flatten_labels
from ..functional.numerics import to_device
from ..functional.points import Stream, derive_seed
from ..functional.structure import check_min_count, structure_of_cosines
from .base import EstimatorMetric
from .reservoir import Chunk, joined, lowest, merged

_LISTS = ("cosines", "labels", "layouts", "tickets")
_DEFAULT_BYTES = 512 * 2**20
_LABEL_BYTES = 256  # for each position


class _LabelledMetric(EstimatorMetric):
    """Keeps cosines with the points and labels, a chunk an update, and does the label work in ``compute``."""

    _on_cpu = ("layouts",)
    cosines: list[Tensor]  # (positions, slices, num_points)
    labels: list[Tensor]  # (positions, columns): the label sets side by side
    layouts: list[Tensor]  # {set: its number of columns}, as JSON bytes
    tickets: list[Tensor]  # (positions,): random numbers, of which the lowest stay past the cap; inf where masked
    seen: Tensor  # positions of text that were given, kept or not

    def __init__(self, dim: int, *, min_count: int = 1, max_positions: int | None = None, **options: Any) -> None:
        super().__init__(dim, **options)
        check_min_count(min_count)
        if max_positions is not None and max_positions < 1:
            raise ValueError(f"max_positions must be positive or None, got {max_positions}.")
        self.min_count = min_count
        # Each position has its cosines, about one row of the table, and its part in the work on the labels.
        self.max_positions = max_positions or _DEFAULT_BYTES // (2 * 4 * math.prod(self.shape) + _LABEL_BYTES)
        self._chunks_seen = 0  # seeds the tickets
        self._in_forward = False
        self._signed_cap = max_positions or 2**27 // math.prod(self.shape)  # saved states name the default by this
        self._sign(self._signed_cap)
        for name in _LISTS:
            self.add_state(name, [], dist_reduce_fx=None)
        self.add_state("seen", torch.zeros(1, dtype=torch.long), dist_reduce_fx="sum")

    def _check(self, z: Tensor, labels: Any, mask: Tensor | None = None) -> tuple[Tensor, dict[str, Tensor], Any]:
        flat, mask = flatten_positions(z, mask, self.dim)
        rows = flatten_labels(labels, z.shape[:-1])
        _join_layouts([*map(_decode, self.layouts[:1] + self.layouts[-1:]), _layout(rows)])
        return flat, rows, mask

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Add a batch to the state, and return the differentiable value of that batch alone."""
        self._in_forward = True  # torchmetrics resets before each batch, and batches must not repeat their tickets
        try:
            return super().forward(*args, **kwargs)
        finally:
            self._in_forward = False

    def reset(self) -> None:
        """Forget everything, so that the same data gives the same sample past ``max_positions``."""
        super().reset()
        if not self._in_forward:
            self._chunks_seen = 0

    @torch.compiler.disable
    def update(self, z: Tensor, labels: Any, mask: Tensor | None = None) -> None:
        """Add ``(..., dim)`` vectors with their labels, where ``mask`` is not 0."""
        z, rows, mask = self._check(z, labels, mask)
        cosines = joined_tiles(cosine_tiles(z, self.estimator.points_for(z), mask))
        seed = derive_seed(self.estimator.seed, Stream.SAMPLE, "tickets", self._chunks_seen)
        tickets = torch.rand(len(z), generator=torch.Generator().manual_seed(seed), dtype=torch.float32, device="cpu")
        tickets = to_device(tickets, z.device)
        self._chunks_seen += 1
        self.seen = self.seen.to(z.device) + (len(z) if mask is None else mask.sum())
        self.result_dtype = cosines.dtype
        self._append(cosines, rows, tickets if mask is None else tickets.masked_fill(~mask, torch.inf))
        self._bound()

    def _append(self, cosines: Tensor, rows: Mapping[str, Tensor], tickets: Tensor) -> None:
        none = cosines.new_empty(len(cosines), 0, dtype=torch.long)
        columns = [none, *(to_device(labels, cosines.device) for labels in rows.values())]
        self.cosines.append(cosines)
        self.labels.append(torch.cat(columns, 1))
        self.layouts.append(_encode(_layout(rows)))
        self.tickets.append(tickets)

    def _chunks(self) -> tuple[list[Chunk], dict[str, int]]:
        """Return the chunks with their labels in one layout. A set that a chunk lacks does not label its positions."""
        layouts = list(map(_decode, self.layouts))
        layout = _join_layouts(layouts)
        labels = [_rearranged(columns, own, layout) for columns, own in zip(self.labels, layouts, strict=True)]
        chunks = list(map(Chunk, self.cosines, labels, self.tickets))
        if not chunks:
            nothing = torch.empty(0, *self.shape, dtype=torch.float32, device=self.device)
            chunks = [Chunk(nothing, nothing.new_empty(0, 0, dtype=torch.long), nothing.new_empty(0))]
        return chunks, layout

    def _store(self, chunks: list[Chunk], layout: Mapping[str, int]) -> None:
        self.cosines = [chunk.cosines for chunk in chunks]
        self.labels = [chunk.labels for chunk in chunks]
        self.tickets = [chunk.tickets for chunk in chunks]
        self.layouts = [_encode(layout) for _ in chunks]

    def _bound(self) -> None:
        """Drop positions once there are an eighth too many, and join chunks once there are many small ones."""
        if sum(len(tickets) for tickets in self.tickets) > 1.125 * self.max_positions or len(self.tickets) > 1000:
            chunks, layout = self._chunks()
            self._store([], layout)  # so that each old chunk is freed as soon as it has been copied
            chunks = merged(chunks, self.max_positions // 32)
            self._store(lowest(chunks, self.max_positions), layout)

    def _copy_state_dict(self) -> dict[str, Any]:
        # Chunks are never written to, so the copy that every forward makes need not clone them.
        return {name: list(state) if isinstance(state, list) else state for name, state in self.metric_state.items()}

    def _reduce_states(self, incoming_state: dict[str, Any]) -> None:
        self.cosines = [chunk.detach() for chunk in self.cosines]
        self.seen = self.seen + incoming_state["seen"].to(self.seen.device)
        for name in _LISTS:
            setattr(self, name, [*incoming_state[name], *getattr(self, name)])
            incoming_state[name] = []  # or it would keep alive the chunks that are about to be replaced
        self._bound()

    def _sync_dist(self, dist_sync_fn: Any = None, process_group: Any = None) -> None:
        """Agree on the sample first, so that all ranks together send no more than ``max_positions``."""
        chunks, layout = self._chunks()
        home, wire = chunks[0].tickets.device, self._wire_device(process_group)
        own = torch.cat([chunk.tickets for chunk in chunks]).to(wire)
        tickets = torch.cat(dist_sync_fn(own, group=process_group or self.process_group))
        if len(tickets) > self.max_positions:
            highest = tickets.kthvalue(self.max_positions).values.clamp(max=1).to(home)
            chunks = [chunk.at(chunk.tickets <= highest) for chunk in chunks]
        self.seen = self._sum_over_ranks(self.seen.to(wire), dist_sync_fn, process_group or self.process_group).to(home)
        whole = joined(chunks)
        self._store([whole._replace(cosines=whole.cosines.float())], layout)
        for name in _LISTS:
            parts = dist_sync_fn(getattr(self, name)[0].to(wire), group=process_group or self.process_group)
            setattr(self, name, [part.to(home) for part in parts])

    def _measure(self) -> dict[str, Tensor]:
        chunks, layout = self._chunks()
        if sum(len(chunk.tickets) for chunk in chunks) > self.max_positions:
            self._store([], layout)  # so that each old chunk is freed as soon as it has been copied
            chunks = lowest(chunks, self.max_positions)
            self._store(chunks, layout)
        cosines = [chunk.cosines for chunk in chunks]
        columns, tickets = torch.cat([chunk.labels for chunk in chunks]), torch.cat([chunk.tickets for chunk in chunks])
        rows = dict(zip(layout, columns.split(list(layout.values()), 1), strict=True))
        points = self.estimator.points_for(cosines[0].new_empty(0, self.dim))
        is_text = tickets.isfinite()
        is_whole = int(self.seen) <= int(is_text.sum())
        return structure_of_cosines(cosines, points, rows, is_text, self.estimator, self.min_count, is_whole)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        if f"{prefix}assignments" in state_dict:  # 0.1.0 kept these; their logs are the cosines, but for a constant
            scale, _ = self.estimator.factors(self.estimator.points_for(torch.empty(0, self.dim)))
            logs = [p.clamp_min(torch.finfo(p.dtype).tiny).log() for p in state_dict.pop(f"{prefix}assignments")]
            state_dict[f"{prefix}cosines"] = [chunk if scale == math.inf else chunk / scale for chunk in logs]
            self.max_positions = self._signed_cap  # its default was higher, and none of its positions is to be lost
            kept = sum(map(len, logs))
            state_dict[f"{prefix}seen"] = torch.tensor([kept + 1 if kept >= self.max_positions else 0])
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        self._chunks_seen += int(self.seen)  # so that no later batch repeats the saved ones' tickets


def _rearranged(columns: Tensor, layout: Mapping[str, int], wanted: Mapping[str, int]) -> Tensor:
    if list(layout) == list(wanted):
        return columns
    rows = dict(zip(layout, columns.split(list(layout.values()), 1), strict=True))
    unlabelled = {name: columns.new_full((len(columns), width), IGNORE) for name, width in wanted.items()}
    return torch.cat(list((unlabelled | rows).values()), 1)


def _encode(layout: Mapping[str, int]) -> Tensor:
    return torch.tensor(list(json.dumps(layout).encode()), dtype=torch.uint8, device="cpu")


def _layout(rows: Mapping[str, Tensor]) -> dict[str, int]:
    return {name: r.shape[1] for name, r in rows.items()}


def _decode(layout: Tensor) -> dict[str, int]:
    return json.loads(bytes(layout.tolist()))


def _join_layouts(layouts: Sequence[Mapping[str, int]]) -> dict[str, int]:
    joined: dict[str, int] = {}
    for layout in layouts:
        for name, width in layout.items():
            if joined.setdefault(name, width) != width:
                raise ValueError(
                    f"The labels {name!r} came with {joined[name]} columns and now with {width}. "
                    "Keep a set's form the same, or reset() first."
                )
    return joined


class InformationStructure(_LabelledMetric):
    """Every measure, adjusted and plug-in, for label sets given as ``{name: tensor}``.

    >>> ids = torch.randint(20, (8, 512))
    >>> metric = InformationStructure(64)
    >>> metric.update(torch.randn(20, 64)[ids], {"token": ids})
    >>> bool(metric.compute()["disentanglement/token"] > 0.5)
    True

    Args:
        dim: Width of the vectors.
        min_count: Labels seen less often in all stay out of variation and regularity.
        max_positions: Past this many positions a uniform sample is kept. The default is what fits in 512 MiB, with the
            work of ``compute``.
        options: The estimator's options, and those of any torchmetrics Metric.
    """

    def compute(self) -> dict[str, Tensor]:
        """Return ``{key: scalar}``."""
        return self._measure()


class _OneMeasure(_LabelledMetric):
    key: ClassVar[str]

    def __init__(self, dim: int, adjusted: bool = True, **options: Any) -> None:
        super().__init__(dim, **options)
        self.adjusted = adjusted

    def _check(self, z: Tensor, labels: Any, mask: Tensor | None = None) -> tuple[Tensor, dict[str, Tensor], Any]:
        return super()._check(z, {"labels": labels}, mask)

    def compute(self) -> Tensor:
        """Return the measure, or 0 before any update."""
        values = self._measure()
        return values.get(f"{'' if self.adjusted else 'plugin/'}{self.key}/labels", values["entropy"])


class Regularity(_OneMeasure):
    """Entropy minus variation, for one label tensor. ``adjusted=False`` gives the paper's plug-in form."""

    key = "regularity"


class Variation(_OneMeasure):
    """How much a label's vectors differ, in the mean. ``adjusted=False`` gives the paper's plug-in form."""

    key = "variation"


class Disentanglement(_OneMeasure):
    """The share of the entropy that one label tensor explains. ``adjusted=False`` gives the paper's plug-in form."""

    key = "disentanglement"
