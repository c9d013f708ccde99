"""Starts a daemon for a job that has none."""

from __future__ import annotations

import atexit
import contextlib
import os
import select
import shutil
import sys
from pathlib import Path

from mtier._client import connect
from mtier.bank_info import memory_allocated
from mtier.errors import MTierNotInitializedError, MTierServiceUnavailableError

_READY = "ready on "


def _mtierctl() -> str:
    in_wheel = Path(__file__).parents[3] / "mtier_native/bin"
    places = [str(in_wheel), str(Path(sys.prefix, "bin")), *os.get_exec_path()]
    if found := shutil.which("mtierctl", path=os.pathsep.join(places)):
        return found
    raise MTierNotInitializedError(
        "cannot find mtierctl to start a daemon. Install mtier's wheel, run scripts/setup, or put "
        "it on PATH"
    )


class _Membership:
    """A `mtierctl fit`, which keeps the job's daemon for as long as its command runs.

    That command runs until its input closes, which is when this process and its forks have ended.
    """

    _exiting = False

    def __init__(self) -> None:
        # A scheduler may signal every process of a job, whose program still needs the daemon.
        script = f'trap "" HUP INT QUIT TERM USR1 USR2; echo "{_READY}$MTIER_SOCKET"; read -r _'
        command = [_mtierctl(), "fit", "--", "/bin/sh", "-c", script]
        (self._input, self._alive), (output, stdout) = os.pipe(), os.pipe()
        ends = ((self._input, 0), (stdout, 1), (stdout, 2))
        files = [(os.POSIX_SPAWN_DUP2, *pair) for pair in ends]
        with open(output, errors="surrogateescape") as lines:
            try:
                # In its own group, so that Ctrl-C does not end it. conda's Python lacks setsid.
                self._pid = os.posix_spawn(
                    command[0], command, os.environ, file_actions=files, setpgroup=0
                )
            finally:
                os.close(stdout)
            said = ""
            for line in lines:
                if line.startswith(_READY):
                    self.socket = line[len(_READY) : -1]
                    atexit.register(setattr, self, "_exiting", True)
                    return
                said += line
        raise MTierServiceUnavailableError(said.strip() or "mtierctl ended without saying why")

    def __del__(self) -> None:
        """Waits for it to tidy up, since a scheduler kills whatever outlives this process.

        `atexit` lets go of this only after all its functions have run, which may use the daemon.
        """
        if not self._exiting:
            return
        with contextlib.suppress(OSError):  # in a fork, it is no child
            os.close(self._alive)
            hang_up = select.poll()
            hang_up.register(self._input)
            if hang_up.poll(0):  # else a fork lives on
                os.waitpid(self._pid, 0)


def ensure_daemon() -> None:
    """Connects to the job's private daemon, unless another answers or a socket is named."""
    try:
        memory_allocated()  # connects, unless the program has
    except MTierServiceUnavailableError:
        if os.environ.get("MTIER_SOCKET"):
            raise
    else:
        return
    connect(_Membership().socket or None)
