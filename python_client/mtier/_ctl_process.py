"""A `mtierctl run` or `mtierctl fit` that keeps a private daemon for this process."""

from __future__ import annotations

import contextlib
import os
import select
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from mtier._library import library_path
from mtier.errors import (
    MTierInvalidArgumentError,
    MTierNotInitializedError,
    MTierServiceUnavailableError,
)

# Starting the driver on a node of many GPUs can take a minute.
_START_SECONDS = 120
# A scheduler may signal every process of a job, whose program still needs the daemon.
_SCRIPT = 'trap "" HUP INT QUIT TERM USR1 USR2; printf "%s\\n" "$MTIER_SOCKET"; read -r _'


def _mtierctl() -> str:
    library = Path(library_path())
    beside = [str(library.parent.parent / "bin")] if library.parent != Path() else []
    places = [*beside, str(Path(sys.prefix, "bin")), *os.get_exec_path()]
    if found := shutil.which("mtierctl", path=os.pathsep.join(places)):
        return found
    raise MTierNotInitializedError(
        "cannot find mtierctl to start a daemon. Install mtier's wheel, run scripts/setup, or put "
        "it on PATH"
    )


def _is_ready(pipe: int, seconds: float) -> bool:
    poll = select.poll()
    poll.register(pipe, select.POLLIN)
    return bool(poll.poll(seconds * 1000))


class CtlProcess:
    """Its command runs until `stop`, or until this process and its forks have ended."""

    def __init__(self, *arguments: str, **variables: str) -> None:
        command = [_mtierctl(), *arguments, "--", "/bin/sh", "-c", _SCRIPT]
        environment = {**os.environ, **variables}
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            (self._stdin, self._input), (self._output, stdout) = os.pipe(), os.pipe()
            ends = enumerate((self._stdin, stdout, log.fileno()))
            files = [(os.POSIX_SPAWN_DUP2, end, number) for number, end in ends]
            with contextlib.ExitStack() as on_failure:
                on_failure.callback(self._close)
                try:
                    # In its own group, so that Ctrl-C does not end it. conda's Python lacks setsid.
                    self._pid = os.posix_spawn(
                        command[0], command, environment, file_actions=files, setpgroup=0
                    )
                finally:
                    os.close(stdout)
                on_failure.callback(self._kill)
                if not (line := self._first_line()):
                    log.seek(0)
                    said = log.read().strip() or "mtierctl ended without saying why"
                    if "--bank" in said:
                        raise MTierInvalidArgumentError(said)
                    raise MTierServiceUnavailableError(said)
                on_failure.pop_all()
        #: Empty if `mtierctl fit` found the node's daemon.
        self.socket = line[:-1]

    def stop(self, seconds: float) -> bool:
        """Whether the daemon has ended, and its directory gone, within that time."""
        os.write(self._input, b"\n")
        try:
            return _is_ready(self._output, seconds)  # it closes with the last of their processes
        finally:
            self._kill()
            self._close()

    def leave(self) -> None:
        """At exit: waits for it to tidy up, unless a fork lives on."""
        with contextlib.suppress(OSError):  # in a fork, it is no child
            os.close(self._input)
            if _is_ready(self._stdin, 0):
                os.waitpid(self._pid, 0)

    def _first_line(self) -> str:
        if not _is_ready(self._output, _START_SECONDS):
            raise MTierServiceUnavailableError(
                f"mtierd did not start in {_START_SECONDS} s. If it has a gpu bank, run nvidia-smi"
            )
        return os.fsdecode(os.read(self._output, select.PIPE_BUF))

    def _kill(self) -> None:
        with contextlib.suppress(ProcessLookupError, ChildProcessError):  # SIGCHLD may be ignored
            os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)

    def _close(self) -> None:
        for end in (self._stdin, self._input, self._output):
            os.close(end)
