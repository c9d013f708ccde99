"""Starts a daemon for a job that has none."""

from __future__ import annotations

import atexit
import os

from mtier._client import connect
from mtier._ctl_process import CtlProcess
from mtier.bank_info import memory_allocated
from mtier.errors import MTierServiceUnavailableError


class _Membership:
    """Keeps the job's daemon until this process and its forks have ended."""

    _exiting = False

    def __init__(self) -> None:
        self.process = CtlProcess("fit")
        atexit.register(setattr, self, "_exiting", True)

    def __del__(self) -> None:
        """Waits for it to tidy up, since a scheduler kills whatever outlives this process.

        `atexit` lets go of this only after all its functions have run, which may use the daemon.
        """
        if self._exiting:
            self.process.leave()


def ensure_daemon() -> None:
    """Connects to the job's private daemon, unless another answers or a socket is named."""
    try:
        memory_allocated()  # connects, unless the program has
    except MTierServiceUnavailableError:
        if os.environ.get("MTIER_SOCKET"):
            raise
    else:
        return
    connect(_Membership().process.socket or None)
