"""Bytes in a bank that are read ahead of need, and may be read again."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable

import torch

from mtier import _cuda, _torch
from mtier.errors import MTierError
from mtier.remote import RemoteTensor
from mtier.tensors import prefetch_many
from mtier.training import _pages, _storage
from mtier.training._storage import Storage
from mtier.training.stats import TransferStats, stalling


class Load:
    """One read of a remote tensor into new memory."""

    __slots__ = ("_remote", "_stream", "target")

    def __init__(self, remote: RemoteTensor, device: torch.device) -> None:
        with _torch.inference_mode(False):  # it may outlast the mode
            self.target = _pages.passing_target(remote, device)
        self._stream = _cuda.current_stream_of(device)
        #: None once the read has ended.
        self._remote: RemoteTensor | None = remote

    def wait(self) -> None:
        if self._remote is not None:
            self._remote.wait()
            self._remote = None

    def abandon(self) -> None:
        """The remote tensor keeps a target until it is waited for, so this takes its memory."""
        if self._remote is not None:
            self.target.data = _storage.nothing_like(self.target)

    def tensor(self, stats: TransferStats) -> torch.Tensor:
        """Waits for it. It is then safe on the current stream, which may be another by now."""
        with stalling(stats):
            self.wait()
        stream = _cuda.current_stream_of(self.target.device)
        if stream is not None and stream != self._stream:
            self.target.record_stream(stream)
        return self.target


class Stash:
    """For one thread at a time."""

    def __init__(self, device: torch.device, stats: TransferStats) -> None:
        self.device = device
        self.remote: RemoteTensor | None = None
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
        load, self._load = self._load, None
        if load is not None:
            load.abandon()

    def evict(self) -> None:
        """The same, and its memory is free on return."""
        if self._load is not None:
            with contextlib.suppress(MTierError):
                self._load.wait()
        self.drop()


def start_loading(stashes: Iterable[Stash]) -> None:
    """As one transfer."""
    if due := [(each, each.remote) for each in stashes if each.remote and not each.is_loaded()]:
        loads = [Load(remote, stash.device) for stash, remote in due]
        targets = [load.target for load in loads]
        prefetch_many([remote for _, remote in due], targets, reuse=True, non_blocking=True)
        for (stash, remote), load in zip(due, loads):
            stash._load = load
            stash._stats.prefetched_bytes += remote.size
