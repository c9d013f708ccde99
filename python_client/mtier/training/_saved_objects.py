"""Gives a custom function's backward the objects that its forward saved.

Under any saved-tensor hooks, PyTorch makes a new plain tensor of what the hook returns. Without
them it gives the object itself, and programs find buffers and marks on it. No hook can undo that,
so `ctx.saved_tensors` is wrapped.
"""

from __future__ import annotations

import functools
import sys
import weakref
from types import FrameType
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from mtier import _torch

#: For each running call of `_saved_tensors`, by its frame, what the hooks have offered.
_offered: dict[FrameType, list[SavedObject | torch.Tensor]] = {}


class SavedObject:
    """A saved tensor's Python object, held without its memory."""

    __slots__ = ("_attributes", "_kind", "_reference")

    def __init__(self, tensor: torch.Tensor, *, exact: bool = True) -> None:
        """If its values will not come back `exact`, only its type and attributes are restored."""
        self._reference = weakref.ref(tensor) if exact else None
        self._kind = type(tensor)
        self._attributes = vars(tensor) or {}

    def is_of(self, tensor: torch.Tensor) -> bool:
        return self._reference is not None and self._reference() is tensor

    def restore(self, unpacked: torch.Tensor) -> torch.Tensor:
        """The object itself if it still lives, else `unpacked` with its type and attributes."""
        if self._reference is not None and (itself := self._reference()) is not None:
            _torch.revive(itself)
            return itself
        tensor = unpacked if type(unpacked) is self._kind else unpacked.as_subclass(self._kind)
        vars(tensor).update({**self._attributes, **vars(tensor)})
        return tensor


def offer(original: SavedObject | torch.Tensor) -> None:
    """An unpack hook calls this with the object that its result stands for."""
    # Only the frame tells whose tensor it is: checkpointing's hook may unpack others.
    if _offered:
        try:
            _offered[sys._getframe(2)].append(original)
        except (KeyError, ValueError):  # it is another's, or PyTorch's own thread has no caller
            pass


def _saved_tensors(ctx: Any) -> tuple[torch.Tensor | None, ...]:
    offered = _offered[sys._getframe()] = []
    try:
        unpacked: tuple[torch.Tensor | None, ...] = super(BackwardCFunction, ctx).saved_tensors
    finally:
        del _offered[sys._getframe()]
    if not offered:
        return unpacked
    return tuple(None if t is None else _choose(t, offered.pop(0), ctx) for t in unpacked)


def _choose(unpacked: torch.Tensor, original: SavedObject | torch.Tensor, ctx: Any) -> torch.Tensor:
    if unpacked.grad_fn is ctx:  # PyTorch too gives a new object for the function's own result
        return unpacked
    return original.restore(unpacked) if isinstance(original, SavedObject) else original


@functools.cache
def wrap_pytorch() -> None:
    kind: Any = BackwardCFunction
    kind.saved_tensors = property(_saved_tensors)
