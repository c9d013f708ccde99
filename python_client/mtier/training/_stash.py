"""Bytes in a bank that are read ahead of need, and may be read again."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from mtier import _cuda
from mtier._batch import Pending, Reads
from mtier.remote import RemoteTensor
from mtier.training import _pages, _storage
from mtier.training._storage import Storage
from mtier.training.stats import TransferStats, stalling


class Load:
    """One read of a remote tensor into new memory. Dropping it abandons the read."""

    __slots__ = ("_pending", "_stream", "_tensor")

    def __init__(self, remote: RemoteTensor, reads: Reads) -> None:
        """It begins with `reads.start()`."""
        with _storage.inference_mode(False):  # it may outlast the mode
            self._tensor = _pages.passing_target(remote)
        self._stream = _cuda.current_stream_of(self._tensor.device)
        self._pending: Pending = reads.add(remote._stored(), self._tensor)

    def settle(self) -> None:
        """Waits until nothing but this keeps its memory."""
        if self._pending.transfer is not None:
            self._pending.transfer.settle()

    def tensor(self, stats: TransferStats) -> torch.Tensor:
        """Waits for it. It is then safe on the current stream, which may be another by now."""
        with stalling(stats):
            self._pending.wait()
        stream = _cuda.current_stream_of(self._tensor.device)
        if stream is not None and stream != self._stream:
            self._tensor.record_stream(stream)
        return self._tensor


class Stash:
    """For one thread at a time."""

    def __init__(self, remote: RemoteTensor | None, stats: TransferStats) -> None:
        self.remote = remote
        self._stats = stats
        self._load: Load | None = None

    def is_loaded(self) -> bool:
        return self._load is not None

    def start_loading(self) -> None:
        start_loading([self])

    def get(self) -> Storage:
        self.start_loading()
        assert self._load is not None
        try:
            return self._load.tensor(self._stats).untyped_storage()
        except Exception:
            self._load = None  # so that the next try reads afresh
            raise

    def drop(self) -> None:
        """Lets go of what was loaded."""
        self._load = None

    def evict(self) -> None:
        """The same, and its memory is free on return."""
        if self._load is not None:
            self._load.settle()
        self.drop()


def start_loading(stashes: Iterable[Stash]) -> None:
    """As one transfer."""
    if due := [(each, each.remote) for each in stashes if each.remote and not each.is_loaded()]:
        reads = Reads(None, blocking=False)
        loads = [Load(remote, reads) for _, remote in due]
        reads.start()
        for (stash, remote), load in zip(due, loads):
            stash._load = load
            stash._stats.prefetched_bytes += remote.size
