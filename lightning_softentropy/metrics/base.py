"""What all the Metrics share."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import torch
import torch.distributed as dist
from torch import Tensor
from torchmetrics import Metric

from ..functional.assignments import Scale
from ..functional.estimator import Estimator
from ..functional.numerics import sum_dtype


class EstimatorMetric(Metric):
    """Holds the estimator's options, and a state that survives casts and bad input."""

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
        scale: Scale | None = None,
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
        """Put the options in the state, so that no collection, merge or checkpoint can mix different ones."""
        estimator = self.estimator
        points = estimator.seed if estimator.points is None else estimator.points.tolist()
        scale = estimator.plugin_scale if isinstance(estimator.plugin_scale, str) else float(estimator.plugin_scale)
        self._add_signature(repr((self.dim, self.shape, scale, points, more)).encode())

    def _add_signature(self, options: bytes) -> None:
        digest = hashlib.blake2b(options, digest_size=8).digest()
        self.add_state("signature", torch.tensor(list(digest), device="cpu"), dist_reduce_fx="max")

    def _has_signature(self, signature: object) -> bool:
        return isinstance(signature, Tensor) and torch.equal(signature.cpu(), self.signature.cpu())

    def _check(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Add a batch to the state, and return the differentiable value of that batch alone."""
        self._check(*args, **kwargs)  # torchmetrics sets the state aside first, and loses it if update raises
        return super().forward(*args, **kwargs)

    def merge_state(self, incoming_state: dict[str, Any] | Metric) -> None:
        """Add the state of a metric with the same options."""
        state = incoming_state.metric_state if isinstance(incoming_state, Metric) else incoming_state
        if not self._has_signature(state.get("signature")):
            raise ValueError("Cannot merge metrics of another kind or with other options: build both in the same way.")
        super().merge_state(dict(state))
        self._update_count += 1
        self._computed = None

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        signature = state_dict.get(f"{prefix}signature")
        if signature is not None and not self._has_signature(signature):
            raise ValueError(
                f"The saved state of {prefix.rstrip('.') or type(self).__name__} is that of a metric with other "
                "options. Build this one in the same way, or leave its state out."
            )
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        self._update_count += signature is not None

    def _wire_device(self, process_group: Any) -> torch.device:
        """Return a device whose tensors the process group can send. NCCL takes none from the CPU."""
        needs_gpu = dist.is_initialized() and dist.get_backend(process_group or self.process_group) == "nccl"
        if needs_gpu and self.device.type != "cuda":
            return torch.device("cuda", torch.cuda.current_device())
        return self.device

    def _sync_dist(self, dist_sync_fn: Any = None, process_group: Any = None) -> None:
        """Sum each state over the ranks."""
        wire = self._wire_device(process_group)
        for name, state in self.metric_state.items():
            if name != "signature" and isinstance(state, Tensor):
                total = self._sum_over_ranks(state.to(wire), dist_sync_fn, process_group or self.process_group)
                setattr(self, name, total.to(state.device))

    def _sum_over_ranks(self, state: Tensor, dist_sync_fn: Any, process_group: Any) -> Tensor:
        return torch.stack(dist_sync_fn(state, group=process_group)).sum(0)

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
