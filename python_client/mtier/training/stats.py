"""What a helper has moved, and what that cost."""

from __future__ import annotations

import contextlib
import dataclasses
import time
import warnings
from collections.abc import Iterator

from mtier.errors import (
    MTierDataLossError,
    MTierOutOfMemoryError,
    MTierServiceUnavailableError,
    MTierTimeoutError,
    MTierWarning,
)

#: Trouble with a bank that a helper rides out, by keeping the tensor where it is.
NO_ROOM = (
    MTierOutOfMemoryError,
    MTierServiceUnavailableError,
    MTierTimeoutError,
    MTierDataLossError,
)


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


class Complaint:
    """Warns once, and again only after a round with nothing to complain of."""

    def __init__(self, subject: str) -> None:
        self._subject = subject
        self._made = False
        self._due = False

    def make(self, error: Exception | str) -> None:
        self._due = True
        if not self._made:
            self._made = True
            message = f"{self._subject}, and the results are unchanged: {error}"
            warnings.warn(message, MTierWarning, stacklevel=2)

    def start_round(self) -> None:
        self._made, self._due = self._due, False
