"""A private daemon, for a script, a notebook or a test."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import signal
import tempfile
from collections.abc import Iterable, Iterator, Mapping

from mtier import _client
from mtier._ctl_process import CtlProcess
from mtier.errors import MTierInvalidArgumentError

BankSpec = str | Mapping[str, object]

_STOP_SECONDS = 10


@dataclasses.dataclass(frozen=True)
class LocalDaemon:
    """A running private daemon. It can stand wherever a socket's path is taken."""

    socket: str
    pid: int

    def __fspath__(self) -> str:
        return self.socket


def _spec(bank: object) -> str:
    if isinstance(bank, Mapping) and not any("," in str(value) for value in bank.values()):
        bank = ",".join(f"{key}={value}" for key, value in bank.items())
    if not isinstance(bank, str) or "\0" in bank:
        raise MTierInvalidArgumentError(
            f'{bank!r:.200} is not a bank. Give "name=ram,kind=host,size=4GiB", or those keys in a '
            "dict whose values have no commas"
        )
    return bank


def _set_socket_variable(value: str | None) -> None:
    if value is None:
        os.environ.pop("MTIER_SOCKET", None)
    else:
        os.environ["MTIER_SOCKET"] = value


@contextlib.contextmanager
def _in_use(socket: str) -> Iterator[None]:
    client, variable = _client.replace(None), os.environ.get("MTIER_SOCKET")
    try:
        _set_socket_variable(socket)
        _client.connect(socket)
        yield
    finally:
        _set_socket_variable(variable)
        _client.replace(client)


@contextlib.contextmanager
def local_daemon(banks: BankSpec | Iterable[BankSpec] | None = None) -> Iterator[LocalDaemon]:
    """Runs a private daemon, which this process and those that it starts use inside the block.

    Args:
        banks: Each a SPEC such as "name=ram,kind=host,size=4GiB", or a dict of those keys. By
            default, the daemon's default banks.

    The daemon ends with the block, or with this process. Remote tensors outlive it. A share that
    was asked for on disk is there for the next one, as under `mtierctl run`.
    """
    if banks is None or isinstance(banks, (str, Mapping)) or not isinstance(banks, Iterable):
        specs = [] if banks is None else [_spec(banks)]
    else:
        specs = [_spec(bank) for bank in banks]
    flags = [word for spec in specs for word in ("--bank", spec)]
    process = CtlProcess("run", *flags, TMPDIR=tempfile.gettempdir())
    owner, pid = os.getpid(), None
    try:
        with _in_use(process.socket):
            pid = _client.current().ask_pid()
            yield LocalDaemon(process.socket, pid)
    finally:
        # In a forked child that is leaving, the daemon is its parent's.
        if os.getpid() == owner and not process.stop(_STOP_SECONDS) and pid:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
