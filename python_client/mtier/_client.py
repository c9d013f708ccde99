"""The connection that this process uses, made on first use."""

from __future__ import annotations

import atexit
import operator
import os
import threading
from typing import Any

import torch

from mtier._library import native
from mtier.errors import MTierError, MTierInvalidArgumentError

BankRef = int | str | None


def whole_number(value: Any) -> int | None:
    """None if it is not one. A truth value is not."""
    if isinstance(value, bool) or getattr(value, "dtype", None) is torch.bool:
        return None
    try:
        return operator.index(value)
    except (TypeError, RuntimeError):
        return None


def text(value: str, what: str) -> bytes:
    """A C string that means what `value` does."""
    try:
        encoded = value.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        encoded = b"\0"
    if b"\0" in encoded:
        raise MTierInvalidArgumentError(f"{value[:80]!r} cannot be {what}")
    return encoded


def bank_text(bank: BankRef) -> bytes | None:
    """A bank's name or number, as libmtier takes it."""
    if bank is None:
        return None
    if isinstance(bank, str):
        return text(bank, "a bank's name")
    number = bank if type(bank) is int else whole_number(bank)
    if number is None:
        raise MTierInvalidArgumentError(
            f"bank_id is a {type(bank).__name__}. Give a bank's number or name, or None"
        )
    return b"%d" % number


def find_daemon(client: native.Client) -> str | None:
    """The present boot id, or None where no daemon answers."""
    try:
        return client.ask_boot_id()
    except MTierError:
        return None


_current: native.Client | None = None
_connecting = threading.Lock()


def current() -> native.Client:
    global _current
    if _current is not None:
        return _current
    with _connecting:
        if _current is None:
            _current = native.connect(None)
        return _current


def replace(client: native.Client | None) -> native.Client | None:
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
    socket = None if path is None else text(os.fsdecode(path), "a socket's path")
    client = native.connect(socket)
    if _current is not None and client.boot_id in (_current.boot_id, find_daemon(_current)):
        return
    if before := replace(client):
        client.earlier = before if before.holds_shares else before.earlier


def _after_fork() -> None:
    global _connecting
    _connecting = threading.Lock()


def _at_exit() -> None:
    """Clients are not closed at exit, so the last second's traffic would go uncounted."""
    if _current is not None:
        _current.report_usage()


os.register_at_fork(after_in_child=_after_fork)
atexit.register(_at_exit)
