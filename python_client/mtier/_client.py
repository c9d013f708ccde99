"""The connection that this process uses, made on first use."""

from __future__ import annotations

import atexit
import ctypes
import operator
import os
import sys
import threading
from collections.abc import Callable
from ctypes import byref, c_void_p
from typing import Any, TypeVar

import torch

from mtier import _abi
from mtier.errors import MTierError, MTierInvalidArgumentError

BankRef = int | str | None
T = TypeVar("T")


def whole_number(value: Any) -> int | None:
    """None if it is not one. A truth value is not."""
    if isinstance(value, bool) or getattr(value, "dtype", None) is torch.bool:
        return None
    try:
        return operator.index(value)
    except (TypeError, RuntimeError):
        return None


def bank_text(bank: BankRef) -> bytes | None:
    """A bank's name or number, as libmtier takes it."""
    if bank is None:
        return None
    if isinstance(bank, str):
        return _abi.text(bank, "a bank's name")
    number = bank if type(bank) is int else whole_number(bank)
    if number is None:
        raise MTierInvalidArgumentError(
            f"bank_id is a {type(bank).__name__}. Give a bank's number or name, or None"
        )
    return b"%d" % number


def interruptibly(call: Callable[[], T]) -> T:
    """Runs a call that may wait for the daemon, so that Ctrl-C still works.

    Python handles signals only between its own instructions, so the call is made on another
    thread. After an interrupt it runs to its end there, and its result is dropped.
    """
    if threading.current_thread() is not threading.main_thread():
        return call()
    calls = [call]
    results: list[T] = []
    failures: list[BaseException] = []
    done = threading.Event()

    def run() -> None:
        try:
            results.append(calls.pop()())
        except BaseException as error:
            failures.append(error)
        done.set()

    try:
        threading.Thread(target=run, name="mtier-call", daemon=True).start()
    except RuntimeError:  # the interpreter is exiting, or has no thread to spare
        return call()
    done.wait()
    # All are popped, so that neither the thread nor a traceback keeps a block alive.
    if failures:
        raise failures.pop()
    return results.pop()


class Client:
    """A connection to one daemon. Its blocks keep it alive."""

    __slots__ = ("boot_id", "earlier", "handle", "holds_shares", "lib", "owned", "unfreed")

    def __init__(self, socket: bytes | None) -> None:
        self.handle: object = None
        self.lib = _abi.library()
        #: The ids of live blocks to which no view points.
        self.owned: set[int] = set()
        #: Frees that were refused, to try again.
        self.unfreed: list[Callable[[], None]] = []
        #: Whether it has published a share that would end with it.
        self.holds_shares = False
        #: The last such client that `connect` replaced, which this keeps alive.
        self.earlier: Client | None = None
        path = ctypes.c_char_p(socket)
        options = _abi.CONNECT_OPTIONS.pack(
            _abi.CONNECT_OPTIONS.size, 0, ctypes.cast(path, c_void_p).value or 0, 0, 0
        )
        handle = c_void_p()
        _abi.check(self.lib.mtier_connect(options, byref(handle)))
        self.handle = c_void_p.from_param(handle.value)
        #: Of the run of the daemon that it first met.
        self.boot_id = self.ask_boot_id()

    def ask_boot_id(self) -> bytes:
        """Does not wait for a daemon that is restarting."""
        seen: list[bytes] = []
        visit = _abi.DaemonVisitor(lambda record, _: seen.append(record.contents.boot_id))
        _abi.check(self.lib.mtier_describe_daemon(self.handle, visit, None))
        return seen[0]

    def find_daemon(self) -> bytes | None:
        """The present boot id, or None where no daemon answers."""
        try:
            return interruptibly(self.ask_boot_id)
        except MTierError:
            return None

    def __del__(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # At exit the kernel does it sooner.
        if self.handle and not finalizing():
            # In a cycle of garbage, its blocks may be finalized after it.
            handle, self.handle = self.handle, None
            self.lib.mtier_disconnect(handle)

    def call(self, function: str, *arguments: Any, of_bank: bool = True) -> None:
        """Calls a function that takes the client first, and may wait for the daemon."""
        call = getattr(self.lib, function)
        interruptibly(lambda: _abi.check(call(self.handle, *arguments), of_bank=of_bank))


_current: Client | None = None
_connecting = threading.Lock()


def current() -> Client:
    global _current
    if _current is not None:
        return _current
    with _connecting:
        if _current is None:
            _current = interruptibly(lambda: Client(None))
        return _current


def replace(client: Client | None) -> Client | None:
    """Makes `client` the current one, and returns the one before."""
    global _current
    before, _current = _current, client
    return before


def connect(path: str | os.PathLike[str] | None = None) -> None:
    """Uses the daemon at `path` from now on; by default, the one that the environment names.

    This is optional: the first call that needs a daemon connects. Remote tensors made earlier stay
    with their own daemon. If this fails, or the daemon is the one in use, nothing changes.
    """
    if path is not None and not isinstance(path, (str, bytes, os.PathLike)):
        raise MTierInvalidArgumentError(f"path is a {type(path).__name__}. Give a socket's path")
    socket = None if path is None else _abi.text(os.fsdecode(path), "a socket's path")
    client = interruptibly(lambda: Client(socket))
    if _current is not None and client.boot_id in (_current.boot_id, _current.find_daemon()):
        return
    if before := replace(client):
        client.earlier = before if before.holds_shares else before.earlier


def _after_fork() -> None:
    global _connecting
    _connecting = threading.Lock()


def _at_exit() -> None:
    """Clients are not closed at exit, so the last second's traffic would go uncounted."""
    if _current is not None and _current.handle:
        _current.lib.mtier_report_usage(_current.handle)


os.register_at_fork(after_in_child=_after_fork)
atexit.register(_at_exit)
