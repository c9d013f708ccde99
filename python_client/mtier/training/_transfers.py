"""Moves storages to a bank and back while a step goes on. All the helpers but `park` use this."""

from __future__ import annotations

import collections
import contextlib
import math
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from mtier import _cuda, _torch
from mtier.errors import (
    MTierDataLossError,
    MTierError,
    MTierOutOfMemoryError,
    MTierServiceUnavailableError,
    MTierTimeoutError,
)
from mtier.remote import RemoteTensor
from mtier.tensors import offload_many, prefetch_many
from mtier.training import _memory, _storage
from mtier.training._fence import DeviceFence
from mtier.training._storage import Storage
from mtier.training.stats import TransferStats, WarnOnce, stalling

#: After these errors of a write, a helper keeps the tensor in memory and goes on.
REFUSALS = (
    MTierOutOfMemoryError,
    MTierServiceUnavailableError,
    MTierTimeoutError,
    MTierDataLossError,
)


class BankedStorage:
    """A storage whose bytes are in `memory`, or else in `remote`. For one thread at a time."""

    def __init__(self, device: torch.device, size: int, stats: TransferStats) -> None:
        self.device = device
        self.size = size
        self.memory: Storage | None = None
        self.remote: RemoteTensor | None = None
        self._stats = stats
        #: What `remote` has been read into, or is being read into if `_reading`.
        self._copy: torch.Tensor | None = None
        self._reading = False
        #: The stream that was current when `_copy` was allocated.
        self._stream: torch.cuda.Stream | None = None

    def is_loaded(self) -> bool:
        """Whether it is in memory, or on its way there."""
        return self.memory is not None or self._copy is not None

    def start_loading(self) -> None:
        start_loading([self])

    def get(self) -> Storage:
        """Waits for its bytes, which are then safe to use on the current stream."""
        self.start_loading()
        if self.memory is not None:
            return self.memory
        assert self._copy is not None
        self._finish_reading()
        stream = _cuda.current_stream_of(self.device)
        if stream is not None and stream != self._stream:
            self._copy.record_stream(stream)
        return self._copy.untyped_storage()

    def unload(self) -> None:
        """Drops what was read from the bank, without waiting."""
        copy, self._copy = self._copy, None
        if copy is not None and self._reading:  # `remote` keeps this tensor until a wait
            _torch.set_data(copy, _storage.nothing_like(copy))

    def evict(self) -> None:
        """Like `unload`, but the memory is free on return."""
        with contextlib.suppress(MTierError):
            self._finish_reading()
        self.unload()

    def end_write(self, *, stored: bool) -> None:
        """Called by a WriteQueue. `stored` is False if the write failed, or is blocked."""

    def _finish_reading(self) -> None:
        if self._copy is not None and self._reading and self.remote is not None:
            try:
                with stalling(self._stats):
                    self.remote.wait()
            except Exception:
                self.unload()  # so that the next try reads afresh
                raise
            self._reading = False


S = TypeVar("S", bound=BankedStorage)


def first_bytes(storages: Iterable[S], size: float) -> list[S]:
    """The fewest storages from the start that add up to `size`, or all of them."""
    taken = []
    for storage in storages:
        if size <= 0:
            break
        taken.append(storage)
        size -= storage.size
    return taken


def start_loading(storages: Iterable[BankedStorage]) -> None:
    """Reads those that are not loaded, as one transfer."""
    if remotes := {each: each.remote for each in storages if each.remote and not each.is_loaded()}:
        with _torch.inference_mode(False):  # the copies may outlast the mode
            copies = {each: _memory.temporary_target(r, each.device) for each, r in remotes.items()}
        prefetch_many(remotes, copies, reuse=True, non_blocking=True)
        for each, remote in remotes.items():
            each._stream = _cuda.current_stream_of(each.device)
            each._reading, each._copy = True, copies[each]
            each._stats.prefetched_bytes += remote.size


def fit_ahead(
    coming: Sequence[BankedStorage], scratch: dict[torch.device, int] | None = None
) -> list[BankedStorage]:
    """Returns those that there is room to load ahead. It evicts loaded ones that no longer fit.

    `coming` has the most urgent first. `scratch` is what the work in hand will allocate.
    """
    fitting = []
    banked = [each for each in coming if each.remote and each.memory is None]
    for device in {each.device for each in banked}:
        there = [each for each in banked if each.device == device]
        free = _memory.free_bytes(device) + sum(each.size for each in there if each.is_loaded())
        spare = _memory.transfer_budget(free - (scratch or {}).get(device, 0))
        for each in there:
            spare -= each.size
            if spare < 0:
                each.evict()
            elif not each.is_loaded():
                fitting.append(each)
    return fitting


def load(
    needed: Sequence[BankedStorage],
    coming: Sequence[BankedStorage],
    scratch: dict[torch.device, int] | None = None,
) -> list[Storage]:
    """Returns the bytes of `needed`, and starts to load as much of `coming` as fits."""
    # If memory runs out or a read fails, `get` will meet the same error when it matters.
    with contextlib.suppress(MTierError, torch.cuda.OutOfMemoryError):
        for each in needed:
            each.start_loading()
        for each in fit_ahead(coming, scratch):
            each.start_loading()
    try:
        return [each.get() for each in needed]
    except torch.cuda.OutOfMemoryError:
        for each in coming:
            each.evict()
        return [each.get() for each in needed]


class _Write(NamedTuple):
    #: Weak, so that the room in the bank is freed as soon as the storage's user goes.
    storage: weakref.ref[BankedStorage]
    fence: DeviceFence
    #: The bytes of all earlier writes.
    start: int


class WriteQueue:
    """The writes under way, oldest first."""

    def __init__(self, stats: TransferStats, warning: WarnOnce) -> None:
        self._stats = stats
        self._warning = warning
        self._writes: collections.deque[_Write] = collections.deque()
        self._end = 0
        #: The least size for which the bank had no room, or 0 if it has failed in another way.
        self.refused_size = math.inf

    def pending_bytes(self) -> int:
        return self._end - self._writes[0].start if self._writes else 0

    def start(self, sources: dict[S, torch.Tensor], fence: DeviceFence, **options: Any) -> None:
        """Sets the `remote` of each storage. `options` are those of `offload_many`."""
        remotes = offload_many(sources, non_blocking=True, stream=fence.stream, **options)
        for storage, remote in remotes.items():
            self._writes.append(_Write(weakref.ref(storage), fence, self._end))
            self._end += storage.size
            storage.remote = remote
            self._stats.offloaded_bytes += remote.size

    def wait(self, most_pending: float = -1) -> None:
        """Waits for the oldest writes until at most that many bytes are pending, or for all."""
        while self._writes:
            reference, fence, _ = self._writes[0]
            if (storage := reference()) is not None and (remote := storage.remote) is not None:
                try:
                    if self.pending_bytes() <= most_pending and not remote.is_ready():
                        return
                    with stalling(self._stats):
                        if stored := fence.wait():
                            remote.wait()
                except REFUSALS as error:
                    storage.end_write(stored=False)
                    self._writes.popleft()
                    self.note_refusal(error, storage.size)
                    continue
                storage.end_write(stored=stored)
            self._writes.popleft()

    def note_refusal(self, error: MTierError, size: int) -> None:
        full = isinstance(error, MTierOutOfMemoryError)
        self.refused_size = min(self.refused_size, size if full else 0)
        self._stats.refused_bytes += size
        self._warning.warn(error)
