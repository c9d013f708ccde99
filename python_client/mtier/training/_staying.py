"""Telling the program of weights that a helper was asked to move, and cannot."""

from __future__ import annotations

import warnings
from collections.abc import Iterable

import torch
from torch import nn

from mtier.errors import MTierWarning
from mtier.training import _allocator, _storage

VIEWED = "another tensor views its memory, as one from an earlier state_dict() does"


def obstacle(tensor: torch.Tensor) -> str | None:
    """Why its memory cannot leave, if it has any."""
    if (storage := _storage.of(tensor)) is None:
        return "its elements are not plain memory" if tensor.numel() else None
    if _storage.is_shared(storage):
        return "it is in memory that other processes share"
    if _allocator.is_placed(storage):
        return "it is in a memory pool, or in memory that is not PyTorch's"
    return None


def warn(helper: str, modules: Iterable[nn.Module], reasons: dict[str, str]) -> None:
    """`reasons` is by the name of the weight."""
    for module in modules:
        if any(type(value) is torch.ScriptObject for value in vars(module).values()):
            reasons[type(module).__name__] = "its module keeps it packed, and not as a tensor"
    if reasons:
        name, reason = next(iter(reasons.items()))
        others = f". {len(reasons) - 1} more stay too" if len(reasons) > 1 else ""
        message = f"{helper} leaves {name!r:.200} in memory, since {reason}{others}"
        warnings.warn(message, MTierWarning, stacklevel=3)
