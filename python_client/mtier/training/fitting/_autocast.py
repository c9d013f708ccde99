"""Autocast keeps its cast of a weight until its outermost block ends, even if the weight changes.

A rerun would cast the weight as it is now.
"""

from __future__ import annotations

import torch

from mtier import _torch
from mtier.training._storage import WeakStorage

#: The storage of an empty tensor that only the cache keeps.
_marker: WeakStorage | None = None


def may_be_cached(tensor: torch.Tensor) -> bool:
    is_weight = tensor.requires_grad and tensor.is_leaf and tensor.dtype is torch.float32
    return is_weight and torch.is_autocast_enabled(tensor.device.type)


def was_cached_before(device: torch.device) -> bool:
    """Whether the cache has lasted since an earlier call."""
    global _marker
    if _marker is not None and _marker.get() is not None:
        return True
    if torch.is_autocast_enabled(device.type) and not _torch.has_saved_tensor_hooks():
        with _torch.no_torch_functions(), torch.inference_mode(False), torch.enable_grad():
            empty = torch.empty(0, 0, dtype=torch.float32, device=device, requires_grad=True)
            torch.mm(empty, empty)
            _marker = WeakStorage(empty.untyped_storage())
    return False
