"""Runs functions on the main thread, between two of its instructions, like a signal handler."""

from __future__ import annotations

import collections
import ctypes
from collections.abc import Callable

from mtier import _abi


class _Calls:
    def __init__(self) -> None:
        self.due: collections.deque[Callable[[], object]] = collections.deque()
        self.asked = False

    def __bool__(self) -> bool:
        """The interpreter calls this. Unlike a ctypes callback, it lets Ctrl-C through."""
        self.asked = False
        while self.due:
            self.due.popleft()()
        return False


_calls = _Calls()
_abi.LEAK(_calls)


def call_soon(function: Callable[[], object]) -> None:
    _calls.due.append(function)
    if not _calls.asked:
        _calls.asked = True
        api = ctypes.pythonapi
        if api.Py_AddPendingCall(api.PyObject_IsTrue, ctypes.py_object(_calls)):
            _calls.asked = False
