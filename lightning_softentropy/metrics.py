"""torchmetrics Metrics: state and syncing around the functions of :mod:`lightning_softentropy.functional`."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torchmetrics import Metric

from .functional.assignments import Scale, assign, flatten_positions
from .functional.entropy import assignment_sum, entropy_of_sum
from .functional.estimator import Estimator
from .functional.labels import IGNORE, flatten_labels
from .functional.numerics import sum_dtype, to_device, working_dtype
from .functional.points import Stream, derive_seed
from .functional.structure import check_min_count, structure_of_assignments


class _EstimatorMetric(Metric):
    """What the metrics share: the estimator's options, and a state that survives casts and bad input."""

    is_differentiable: bool | None = True
    higher_is_better: bool | None = None
    full_state_update: bool | None = False
    plot_lower_bound: float | None = 0.0
    plot_upper_bound: float | None = 1.0
    _on_cpu: ClassVar[tuple[str, ...]] = ()
    signature: Tensor

    def __init__(
        self,
        dim: int,
        *,
        num_points: int = 50,
        scale: Scale = 100.0,
        subspace_dim: int | None = None,
        seed: int = 0,
        points: Tensor | None = None,
        **kwargs: Any,
    ) -> None:
        # With a cached result, a rank that had no update would skip the next sync and leave the others waiting.
        super().__init__(**{"compute_with_cache": False, **kwargs})
        self.dim = dim
        self.estimator = Estimator(
            num_points=num_points, scale=scale, subspace_dim=subspace_dim, seed=seed, points=points
        )
        self.shape = self.estimator.shape(dim)
        self.result_dtype = torch.float32

    def _sign(self, *more: object) -> None:
        """Put the options in the state, so that neither MetricCollection nor merge_state can mix different ones."""
        estimator = self.estimator
        points = estimator.seed if estimator.points is None else estimator.points.tolist()
        scale = estimator.scale if isinstance(estimator.scale, str) else float(estimator.scale)
        digest = hashlib.blake2b(repr((self.dim, self.shape, scale, points, more)).encode(), digest_size=8).digest()
        self.add_state("signature", torch.tensor(list(digest)), dist_reduce_fx="max")

    def _check(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Add a batch to the state, and return the differentiable value of that batch alone."""
        self._check(*args, **kwargs)  # torchmetrics sets the state aside first, and loses it if update raises
        return super().forward(*args, **kwargs)

    def merge_state(self, incoming_state: dict[str, Any] | Metric) -> None:
        """Add the state of a metric with the same options."""
        state = incoming_state.metric_state if isinstance(incoming_state, Metric) else incoming_state
        signature = state.get("signature")
        if not isinstance(signature, Tensor) or not torch.equal(signature.cpu(), self.signature.cpu()):
            raise ValueError("Cannot merge metrics of another kind or with other options: build both in the same way.")
        super().merge_state(incoming_state)
        self._update_count += 1
        self._computed = None

    def plot(self, val: Any = None, ax: Any = None) -> Any:
        """Plot a result, a sequence of results, or by default the current value."""
        return self._plot(val, ax)

    def _apply(self, fn: Callable, exclude_state: Sequence[str] = "") -> Self:
        """Follow the parent module to its device, but never to its dtype."""
        device = fn(torch.zeros(1, device=self.device)).device

        def move(state: Tensor) -> Tensor:
            return state.to(device, sum_dtype(device) if state.dtype == torch.float64 else None)

        super()._apply(move, (*exclude_state, *self._on_cpu))
        return self


class SoftEntropy(_EstimatorMetric):
    """The soft entropy of all the vectors seen, from a state of ``num_points`` numbers a slice.

    >>> metric = SoftEntropy(64)
    >>> metric.update(torch.randn(8, 512, 64))
    >>> bool(metric.compute() > 0.99)
    True

    Args:
        dim: Width of the vectors.
        options: The estimator's options, and those of any torchmetrics Metric.
    """

    total: Tensor

    def __init__(self, dim: int, **options: Any) -> None:
        super().__init__(dim, **options)
        self._sign()
        self.add_state("total", torch.zeros(self.shape, dtype=sum_dtype(self.device)), dist_reduce_fx="sum")

    def _check(self, z: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        return flatten_positions(z, mask, self.dim)

    @torch.compiler.disable
    def update(self, z: Tensor, mask: Tensor | None = None) -> None:
        """Add ``(..., dim)`` vectors, where ``mask`` is not 0."""
        z, mask = self._check(z, mask)
        total = assignment_sum(z, self.estimator.points_for(z), self.estimator.scale, mask)
        self.total = self.total + total.to(self.total)
        self.result_dtype = working_dtype(z)

    def compute(self) -> Tensor:
        """Return the entropy, in [0, 1]."""
        return entropy_of_sum(self.total).mean().to(self.result_dtype)


class _LabelledMetric(_EstimatorMetric):
    """Keeps assignments and labels, a chunk an update, and does the label work in ``compute``."""

    _on_cpu = ("layouts",)
    assignments: list[Tensor]  # (positions, slices, num_points)
    labels: list[Tensor]  # (positions, columns): the label sets side by side
    layouts: list[Tensor]  # {set: its number of columns}, as JSON bytes
    tickets: list[Tensor]  # (positions,): random numbers, of which the lowest stay past the cap; inf where masked

    def __init__(self, dim: int, *, min_count: int = 1, max_positions: int | None = None, **options: Any) -> None:
        super().__init__(dim, **options)
        check_min_count(min_count)
        if max_positions is not None and max_positions < 1:
            raise ValueError(f"max_positions must be positive or None, got {max_positions}.")
        self.min_count = min_count
        self.max_positions = max_positions or 2**27 // (self.shape[0] * self.shape[1])
        self._chunks_seen = 0  # seeds the tickets
        self._in_forward = False
        self._sign(self.max_positions)
        for name in ("assignments", "labels", "layouts", "tickets"):
            self.add_state(name, [], dist_reduce_fx=None)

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
        p = assign(z, self.estimator.points_for(z), self.estimator.scale, mask)
        seed = derive_seed(self.estimator.seed, Stream.SAMPLE, "tickets", self._chunks_seen)
        tickets = torch.rand(len(z), generator=torch.Generator().manual_seed(seed), dtype=torch.float32, device="cpu")
        tickets = to_device(tickets, z.device)
        self._chunks_seen += 1
        self.result_dtype = p.dtype
        self._append(p, rows, tickets if mask is None else tickets.masked_fill(~mask, torch.inf))
        self._bound()

    def _append(self, p: Tensor, rows: Mapping[str, Tensor], tickets: Tensor) -> None:
        columns = [p.new_empty(len(p), 0, dtype=torch.long), *(to_device(r, p.device) for r in rows.values())]
        self.assignments.append(p)
        self.labels.append(torch.cat(columns, 1))
        self.layouts.append(torch.tensor(list(json.dumps(_layout(rows)).encode()), dtype=torch.uint8, device="cpu"))
        self.tickets.append(tickets)

    def _joined(self) -> tuple[Tensor, dict[str, Tensor], Tensor]:
        """Join the chunks, to at most ``max_positions``. A set that a chunk lacks does not label its positions."""
        if not self.assignments:
            empty = torch.empty(0, *self.shape, dtype=torch.float32, device=self.device)
            return empty, {}, empty.new_empty(0)
        layouts = list(map(_decode, self.layouts))
        chunks = [
            dict(zip(own, c.split(list(own.values()), 1), strict=True))
            for own, c in zip(layouts, self.labels, strict=True)
        ]
        rows = {
            name: torch.cat(
                [
                    chunk[name] if name in chunk else c.new_full((len(c), width), IGNORE)
                    for chunk, c in zip(chunks, self.labels, strict=True)
                ]
            )
            for name, width in _join_layouts(layouts).items()
        }
        p = self.assignments[0] if len(self.assignments) == 1 else torch.cat(self.assignments)
        tickets = torch.cat(self.tickets)
        if len(tickets) <= self.max_positions:
            return p, rows, tickets
        kept = tickets.topk(self.max_positions, largest=False, sorted=False).indices.sort().values
        return p[kept], {name: r[kept] for name, r in rows.items()}, tickets[kept]

    def _compact(self, dtype: torch.dtype | None = None) -> None:
        p, rows, tickets = self._joined()
        self.assignments, self.labels, self.layouts, self.tickets = [], [], [], []
        self._append(p.to(dtype or p.dtype), rows, tickets)

    def _bound(self) -> None:
        if sum(t.shape[0] for t in self.tickets) > 1.25 * self.max_positions or len(self.tickets) > 1000:
            self._compact()

    def _copy_state_dict(self) -> dict[str, Any]:
        # Chunks are never written to, so the copy that every forward makes need not clone them.
        return {name: list(state) if isinstance(state, list) else state for name, state in self.metric_state.items()}

    def _reduce_states(self, incoming_state: dict[str, Any]) -> None:
        self.assignments = [p.detach() for p in self.assignments]
        for name in ("assignments", "labels", "layouts", "tickets"):
            setattr(self, name, [*incoming_state[name], *getattr(self, name)])
        self._bound()

    def _sync_dist(self, *args: Any, **kwargs: Any) -> None:
        self._compact(torch.float32)  # every rank sends one chunk of the same dtypes, even if it has seen nothing
        for name in ("assignments", "labels", "layouts", "tickets"):
            setattr(self, name, [chunk.to(self.device) for chunk in getattr(self, name)])
        super()._sync_dist(*args, **kwargs)

    def _measure(self) -> dict[str, Tensor]:
        p, rows, tickets = self._joined()
        return structure_of_assignments(p, rows, tickets.isfinite(), seed=self.estimator.seed, min_count=self.min_count)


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
        max_positions: Past this many positions a uniform sample is kept. The default is what fits in 512 MiB.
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
    """The plain mean of the labels' entropies. ``adjusted=False`` gives the paper's plug-in form."""

    key = "variation"


class Disentanglement(_OneMeasure):
    """The share of the entropy that one label tensor explains. ``adjusted=False`` gives the paper's plug-in form."""

    key = "disentanglement"
