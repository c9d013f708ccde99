"""What a helper reports to the program."""

from __future__ import annotations

import contextlib
import dataclasses
import time
import warnings
from collections.abc import Iterator

from mtier.errors import MTierWarning


@dataclasses.dataclass
class TransferStats:
    """Totals since the helper was made."""

    offloaded_bytes: int = 0
    prefetched_bytes: int = 0
    #: Bytes that stayed resident because a bank would not take them.
    refused_bytes: int = 0
    #: Time that the calling threads waited for copies. On a GPU, that includes waiting for the
    #: kernels which those copies follow.
    stalled_seconds: float = 0.0


@contextlib.contextmanager
def stalling(stats: TransferStats) -> Iterator[None]:
    start = time.perf_counter()
    try:
        yield
    finally:
        stats.stalled_seconds += time.perf_counter() - start


class WarnOnce:
    """Warns once. It warns again only after a whole step without the trouble."""

    def __init__(self, subject: str) -> None:
        self._subject = subject
        self._muted = self._seen_in_step = False

    def warn(self, cause: Exception | str) -> None:
        self._seen_in_step = True
        if not self._muted:
            self._muted = True
            message = f"{self._subject}, and the results are unchanged: {cause}"
            warnings.warn(message, MTierWarning, stacklevel=2)

    def start_step(self) -> None:
        self._muted, self._seen_in_step = self._seen_in_step, False
