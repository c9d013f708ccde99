"""What keeps `park` and `offload_weights` from moving a tensor."""

from __future__ import annotations

import bisect
import functools
import math
import warnings
from collections.abc import Iterable

import torch
from torch import nn

from mtier import _graphs
from mtier.errors import MTierWarning
from mtier.fence import Fence
from mtier.training import _storage

VIEWED = "another tensor views its memory, as one from an earlier state_dict() does"


def await_gpus(devices: set[torch.device], *, unrelated_graphs: bool) -> None:
    """Raises if a CUDA graph may use tensors there, and waits for every stream that may.

    The wait has no limit, since these helpers then empty PyTorch's cache, which waits as long.
    """
    if not unrelated_graphs:
        _graphs.check_none_on(devices)
    for device in devices:
        if device.type == "cuda":
            Fence(device).wait()


class Obstacles:
    """For one pass over a model, since it takes the allocator's slow snapshot only once."""

    def of(self, tensor: torch.Tensor) -> str | None:
        """Why its memory cannot leave, if it has any."""
        if (storage := _storage.of(tensor)) is None:
            return "its elements are not plain memory" if tensor.numel() else None
        if _storage.is_shared(storage):
            return "it is in memory that other processes share"
        if tensor.is_cuda and self._is_placed(storage):
            return "it is in a memory pool, or in memory that is not PyTorch's"
        return None

    def _is_placed(self, storage: _storage.Storage) -> bool:
        place = bisect.bisect(self._segments, (storage.data_ptr(), math.inf))
        _, end, pooled = self._segments[place - 1] if place else (0, 0, False)
        return pooled if storage.data_ptr() < end else _storage.is_foreign(storage)

    @functools.cached_property
    def _segments(self) -> list[tuple[int, int, bool]]:
        """The start and end of each, and whether it belongs to a pool."""
        native = torch.cuda.get_allocator_backend() == "native"
        found = torch.cuda.memory_snapshot() if native else []  # type: ignore[no-untyped-call]
        return sorted(
            (s["address"], s["address"] + s["total_size"], any(s["segment_pool_id"])) for s in found
        )


def warn(helper: str, modules: Iterable[nn.Module], reasons: dict[str, str]) -> None:
    """`reasons` says why each weight stays, by its name."""
    for module in modules:
        if any(type(value) is torch.ScriptObject for value in vars(module).values()):
            reasons[type(module).__name__] = "its module keeps it packed, and not as a tensor"
    if reasons:
        name, reason = next(iter(reasons.items()))
        others = f". {len(reasons) - 1} more stay too" if len(reasons) > 1 else ""
        message = f"{helper} leaves {name!r:.200} in memory, since {reason}{others}"
        warnings.warn(message, MTierWarning, stacklevel=3)
