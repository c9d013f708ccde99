"""Starts a daemon for a job that has none."""

from __future__ import annotations

import os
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


def _join_the_jobs_daemon() -> str:
    """Returns its socket. `mtierctl fit` keeps that daemon for as long as its command runs.

    This command runs until its input closes, which is when this process and its forks have ended.
    """
    script = f'echo "{_READY}$MTIER_SOCKET"; read -r _'
    command = [_mtierctl(), "fit", "--", "/bin/sh", "-c", script]
    (stdin, _), (output, stdout) = os.pipe(), os.pipe()
    files = [(os.POSIX_SPAWN_DUP2, *pair) for pair in ((stdin, 0), (stdout, 1), (stdout, 2))]
    with open(output, errors="surrogateescape") as lines:
        try:
            # In a group of its own, so that Ctrl-C does not end it. conda's Python lacks setsid.
            os.posix_spawn(command[0], command, os.environ, file_actions=files, setpgroup=0)
        finally:
            os.close(stdin)
            os.close(stdout)
        said = ""
        for line in lines:
            if line.startswith(_READY):
                return line[len(_READY) : -1]
            said += line
    raise MTierServiceUnavailableError(said.strip() or "mtierctl ended without saying why")


def ensure_daemon() -> None:
    """Connects to the job's private daemon, unless another answers or a socket is named."""
    try:
        memory_allocated()  # connects, unless the program has
    except MTierServiceUnavailableError:
        if os.environ.get("MTIER_SOCKET"):
            raise
    else:
        return
    connect(_join_the_jobs_daemon() or None)
