"""Calls back at the end of a backward pass."""

from __future__ import annotations

import atexit
import functools
import time
from collections.abc import Callable

from mtier import _torch
from mtier._weak import WeakSet

_PATIENCE = 1

_queued: WeakSet[Callable[[], None]] = WeakSet()


def at_end(callback: Callable[[], None]) -> None:
    """Runs it at the end of the current backward pass."""
    _queued.add(own := functools.partial(callback))
    _torch.after_backward(own)


@atexit.register
def _await_release() -> None:
    """A GPU's thread drops a callback after backward returns, and aborts if Python has ended."""
    deadline = time.monotonic() + _PATIENCE
    while len(_queued) and time.monotonic() < deadline:
        time.sleep(0.001)
