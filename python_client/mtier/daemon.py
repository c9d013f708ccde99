"""A private daemon, for a script, a notebook or a test."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from mtier import _client
from mtier._library import library_path
from mtier.errors import (
    MTierInvalidArgumentError,
    MTierNotInitializedError,
    MTierServiceUnavailableError,
)

BankSpec = str | Mapping[str, object]

# Starting the driver on a node of many GPUs can take a minute.
_START_SECONDS = 120
_STOP_SECONDS = 10


@dataclasses.dataclass(frozen=True)
class LocalDaemon:
    """A running private daemon. It can stand wherever a socket's path is taken."""

    socket: str
    pid: int

    def __fspath__(self) -> str:
        return self.socket


def _program() -> str:
    library = Path(library_path())
    beside = [library.parent.parent / "bin"] if library.parent != Path() else []
    for directory in [*beside, Path(sys.prefix, "bin")]:
        if found := shutil.which("mtierd", path=str(directory)):
            return found
    if found := shutil.which("mtierd"):
        return found
    raise MTierNotInitializedError(
        "cannot find mtierd. Install mtier's wheel, run scripts/setup, or put it on PATH"
    )


def _spec(bank: object) -> str:
    if isinstance(bank, Mapping) and not any("," in str(value) for value in bank.values()):
        bank = ",".join(f"{key}={value}" for key, value in bank.items())
    if not isinstance(bank, str) or "\0" in bank:
        raise MTierInvalidArgumentError(
            f'{bank!r:.200} is not a bank. Give "name=ram,kind=host,size=4GiB", or those keys in a '
            "dict whose values have no commas"
        )
    return bank


def _await_ready(supervisor: socket.socket, log: Path) -> None:
    supervisor.settimeout(_START_SECONDS)
    try:
        ready = supervisor.recv(1)
    except OSError:
        raise MTierServiceUnavailableError(
            f"mtierd did not start in {_START_SECONDS} s. Check nvidia-smi, if it has a gpu bank"
        ) from None
    if not ready:
        said = log.read_text(errors="replace").strip()
        error = MTierInvalidArgumentError if "--bank" in said else MTierServiceUnavailableError
        raise error(said or "mtierd ended without saying why")


def _stop(process: subprocess.Popen[bytes], supervisor: socket.socket) -> None:
    supervisor.shutdown(socket.SHUT_RDWR)  # in a Slurm job it ignores SIGTERM
    process.terminate()
    try:
        process.wait(_STOP_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def _set_socket_variable(value: str | None) -> None:
    if value is None:
        os.environ.pop("MTIER_SOCKET", None)
    else:
        os.environ["MTIER_SOCKET"] = value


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
    command = [_program(), "--config", os.devnull, "--socket-mode=0600", "--log-level=warning"]
    command += ["--temporary", *(f"--bank={spec}" for spec in specs)]
    owner = os.getpid()
    with contextlib.ExitStack() as cleanup:
        directory = Path(tempfile.mkdtemp(prefix="mtier-"))
        cleanup.callback(shutil.rmtree, directory, ignore_errors=True)
        path, log = str(directory / "mtierd.sock"), directory / "log"
        supervisor, theirs = socket.socketpair()
        cleanup.enter_context(supervisor)
        with theirs, log.open("wb") as log_file:
            # In a session of its own, so that Ctrl-C in a notebook does not end it.
            process = subprocess.Popen(
                [*command, "--socket", path, "--supervisor-fd", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=log_file,
                stderr=log_file,
                start_new_session=True,
            )
        cleanup.callback(_stop, process, supervisor)
        _await_ready(supervisor, log)

        cleanup.callback(_client.replace, _client.replace(None))
        cleanup.callback(_set_socket_variable, os.environ.get("MTIER_SOCKET"))
        _set_socket_variable(path)
        _client.connect(path)
        try:
            yield LocalDaemon(path, process.pid)
        finally:
            if os.getpid() != owner:
                cleanup.pop_all()  # a forked child is leaving; the daemon is its parent's
