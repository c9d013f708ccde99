"""Storages that live in a bank, and are in memory only while something uses them."""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Container, Sequence
from typing import NamedTuple

import torch

from mtier import _cuda, _torch
from mtier._weak import WeakSet, WeakValues
from mtier.bank_info import BankRef
from mtier.remote import RemoteTensor
from mtier.training import _mapped_memory, _storage
from mtier.training._fence import DeviceFence
from mtier.training._storage import Storage
from mtier.training._transfers import (
    REFUSALS,
    BankedStorage,
    WriteQueue,
    first_bytes,
    start_loading,
)
from mtier.training._util import in_buckets
from mtier.training.stats import TransferStats, WarnOnce

# How many seconds a write waits for other streams.
_PATIENCE = 2


class Cast(NamedTuple):
    """A conversion that is done each time that its result is needed."""

    source: PagedStorage
    source_dtype: torch.dtype
    dtype: torch.dtype


class PagedStorage(BankedStorage):
    """Its bytes are those of `memory` if it has any, else of `cast`, `pieces` or `remote`.

    `memory` may be written at any time, and `remote` is None once it certainly has been. Memory
    that is not on `device` is only the source for a copy.
    """

    def __init__(self, pager: Pager, device: torch.device, size: int) -> None:
        super().__init__(device, size, pager.stats)
        self.pager = pager
        #: A tensor over `memory`, by which any other pager sees that it must not move that.
        self.claim: torch.Tensor | None = None
        #: Whether a write has been tried since its last use. It is not tried twice.
        self.write_tried = False
        self.cast: Cast | None = None
        #: Those whose `cast` has this one as its source.
        self.casts: WeakSet[PagedStorage] = WeakSet()
        #: Consecutive parts of it, which load and leave one by one.
        self.pieces: list[PagedStorage] = []
        self._alias: weakref.ref[Storage] | None = None

    def start_loading(self) -> None:
        start_loading([self if self.cast is None else self.cast.source])

    def get(self) -> Storage:
        if self.memory is not None or self.cast is None:
            return super().get()
        source, source_dtype, dtype = self.cast
        return _storage.flat(source.get(), source_dtype).to(dtype).untyped_storage()

    def end_write(self, *, stored: bool) -> None:
        if self in self.pager.leaving:
            if stored:
                self.pager.release(self)
            else:
                self.remote = None
            self.pager.leaving.remove(self)

    def alias(self) -> Storage:
        """A storage that views and holds `memory`. It is one object, since savers find ties so."""
        alias = None if self._alias is None else self._alias()
        if alias is None or (alias.data_ptr(), len(alias)) != (self.get().data_ptr(), self.size):
            self._alias = weakref.ref(alias := self.get()[:])
        return alias

    def is_held(self) -> bool:
        """Whether an ordinary tensor, native code or another process may use `memory`."""
        if (memory := self.memory) is None or memory.device != self.device:
            return False
        others = _storage.is_address_taken(memory) or _storage.is_shared(memory)
        return others or _storage.holders(memory) > (self.claim is not None)

    def is_mapped(self) -> bool:
        """Whether `memory` is a mapping that no operation has written, and so costs nothing."""
        return self.remote is not None and _mapped_memory.is_mapping(self.memory)

    def is_viewed(self) -> bool:
        """Whether an ordinary tensor views `memory`."""
        own = (self._alias is not None and self._alias() is not None) + (self.claim is not None)
        return self.memory is not None and _storage.holders(self.memory) > own

    def can_leave(self) -> bool:
        return (
            self.memory is not None and self.size > 0 and not (self.write_tried or self.is_held())
        )

    def is_stored(self) -> bool:
        """Whether the bank has the bytes of `memory`. On a GPU, writing is as quick as checking."""
        if self.remote is None or self.memory is None or self.memory.device.type != "cpu":
            return False
        return _mapped_memory.equals(self.remote, self.memory)


class Pager:
    """Keeps the storages that were used last in memory, and frees one only once it is stored.

    It is thread-safe. What a bank refuses stays in memory, with a warning.
    """

    def __init__(self, bank: BankRef, subject: str, stats: TransferStats | None = None) -> None:
        self.bank = bank
        self.stats = stats or TransferStats()
        self.warning = WarnOnce(subject)
        #: The bytes that stay in memory between uses.
        self.window = 0
        #: Whether the results of operations are paged too.
        self.pages_results = False
        self.lock = threading.RLock()
        #: Those that are being written to the bank.
        self.leaving: set[PagedStorage] = set()
        self._writes = WriteQueue(self.stats, self.warning)
        #: Those that have memory, by that memory, in the order of their last use.
        self._resident = WeakValues[Storage, PagedStorage]()

    def add(self, remote: RemoteTensor, device: torch.device) -> PagedStorage:
        paged = PagedStorage(self, device, remote.size)
        paged.remote = remote
        return paged

    def adopt(self, memory: Storage, device: torch.device | None = None) -> PagedStorage:
        """`memory` leaves once no ordinary tensor views it. It comes back on `device`."""
        with self.lock:
            paged = self._resident.get(memory) or PagedStorage(self, device or memory.device, 0)
            self.set_memory(paged, memory)
            return paged

    def set_memory(self, paged: PagedStorage, memory: Storage) -> None:
        """From now on `memory` has its bytes, and may be written at any time."""
        with self.lock:
            for cast in paged.casts:
                self.set_memory(cast, cast.get())
            if paged.cast is not None:
                paged.cast.source.casts.discard(paged)
            # In this order, so that it has its bytes wherever a Ctrl-C comes.
            before, paged.claim, paged.memory = paged.memory, None, memory
            paged.size, paged.cast, paged.write_tried = memory.nbytes(), None, False
            paged.claim, paged.pieces = _storage.flat(memory), []
            paged.unload()
            if before is not None:
                self._resident.discard(before)
            self._resident[memory] = paged

    def release(self, paged: PagedStorage) -> None:
        """Drops its memory, whose bytes the bank has."""
        if paged.memory is not None:
            memory, paged.claim, paged.memory = paged.memory, None, None
            self._resident.discard(memory)

    def use(self, used: Sequence[PagedStorage]) -> list[Storage]:
        """For one operation. Any may be written, since an optimizer's kernels do not declare it."""
        with self.lock:
            self.trim(self.window, used)
            return self.load_for_writing(used)

    def load_for_writing(self, written: Sequence[PagedStorage]) -> list[Storage]:
        """This frees their room in the bank."""
        with self.lock:
            self._prepare(written)
            start_loading(written)
            for paged in written:
                self.set_memory(paged, paged.get())
                paged.remote = None
            return [paged.get() for paged in written]

    def load_for_reading(self, paged: PagedStorage) -> Storage:
        """It stays loaded until its `unload`."""
        with self.lock:
            self._prepare([paged])
            return paged.get()

    def split(self, paged: PagedStorage, sizes: list[int]) -> list[PagedStorage]:
        """Its pieces, which have these sizes. There are none if it has to stay in memory."""
        with self.lock:
            if [piece.size for piece in paged.pieces] != sizes:
                self._join(paged)
                self._send([paged] if paged.can_leave() else [])
                self._finish_writes()
                if paged.memory is None and (remote := paged.remote) is not None:
                    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
                    paged.unload()
                    paged.pieces = [self.add(remote[a:b], paged.device) for a, b in bounds]
                    paged.remote = None
            return paged.pieces

    def expose(self, paged: PagedStorage, *, for_saving: bool) -> Storage:
        """For the program itself, which may or may not write it.

        A checkpoint holds every tensor at once, so `for_saving` maps the bank or a file instead.
        """
        with self.lock:
            self._join(paged)
            if paged in self.leaving:
                self._finish_writes()
            if for_saving and not paged.is_mapped() and paged.can_leave():
                self._send([paged])
                self._finish_writes()
            if for_saving and paged.memory is None and paged.remote and paged.size:
                self.set_memory(paged, _mapped_memory.of(paged.remote, paged.device))
            elif not for_saving or paged.memory is None:
                self._prepare([paged])
                self.set_memory(paged, paged.get())
            return paged.get()

    def foreach_bytes(self) -> float:
        """What one `foreach` call takes at a time."""
        return self.window

    def warn_of_address(self) -> None:
        self.warning.warn("the program has taken a tensor's address, and may use it at any time")

    def after_write(self) -> None:
        """Called after an operation that wrote one of its storages."""

    def trim(self, most_bytes: int = 0, keeping: Container[PagedStorage] = ()) -> None:
        """Starts to send the least recently used, until at most `most_bytes` are left idle."""
        with self.lock:
            idle = [paged for paged in self._idle() if paged not in keeping]
            self._send(first_bytes(idle, sum(paged.size for paged in idle) - most_bytes))

    def write_back(self, most_pending: float, keeping: Container[PagedStorage] = ()) -> None:
        """Starts to send all that are idle, and waits until at most so many bytes are under way."""
        with self.lock:
            self._send([paged for paged in self._idle() if paged not in keeping], most_pending)

    def held(self) -> int:
        """The bytes that it has on their devices."""
        return sum(
            paged.size
            for paged in self._resident.values()
            if (memory := paged.memory) is not None
            and memory.device == paged.device
            and not paged.is_mapped()
        )

    def flush(self) -> None:
        """On return, all that can leave memory has left it."""
        with self.lock:
            for bucket in in_buckets(((p, p.size) for p in self._idle()), self.window):
                self._send(bucket)
            self._finish_writes()

    def start_step(self) -> None:
        """What a bank refused is offered again."""
        with self.lock:
            self._finish_writes()
            self.warning.start_step()
            for paged in self._resident.values():
                paged.write_tried = False

    def _idle(self) -> list[PagedStorage]:
        return [paged for paged in self._resident.values() if paged.can_leave()]

    def _prepare(self, used: Sequence[PagedStorage]) -> None:
        """Afterwards none is being sent, and any memory that they have is on their devices."""
        if not self.leaving.isdisjoint(used):
            self._finish_writes()
        for paged in used:
            self._join(paged)
            if paged.memory is not None and paged.memory.device != paged.device:
                if paged.is_stored():
                    self.release(paged)
                else:
                    moved = _storage.flat(paged.memory).to(paged.device)
                    self.set_memory(paged, moved.untyped_storage())

    def _join(self, paged: PagedStorage) -> None:
        """Makes one memory of its pieces. That is the host's, since it may only be saved."""
        if paged.pieces:
            with _torch.inference_mode(False):
                whole = torch.empty(paged.size, dtype=torch.uint8, device=_cuda.CPU)
                parts = whole.split_with_sizes([piece.size for piece in paged.pieces])
                for piece, part in zip(paged.pieces, parts):
                    if piece.memory is None and piece.remote is not None:
                        piece.remote.prefetch(part, reuse=True)
                    else:
                        part.copy_(_storage.flat(piece.get()))
            self.set_memory(paged, whole.untyped_storage())

    def _send(self, leaving: list[PagedStorage], most_pending: float | None = None) -> None:
        """It waits for earlier writes only once these have started, so the link is never idle."""
        earlier = self._writes.pending_bytes()
        by_device: dict[torch.device, list[PagedStorage]] = {}
        for paged in leaving:
            if paged.is_stored():
                self.release(paged)
            else:
                paged.remote, paged.write_tried, paged.size = None, True, paged.get().nbytes()
                by_device.setdefault(paged.get().device, []).append(paged)
        for device, there in by_device.items():
            if (fence := DeviceFence.make(device, _PATIENCE)) is not None:
                self._start_writes(there, fence)
        if most_pending is not None:
            self._writes.wait(most_pending)
        elif leaving:
            self._writes.wait(self._writes.pending_bytes() - earlier)

    def _start_writes(self, leaving: list[PagedStorage], fence: DeviceFence) -> None:
        self.leaving.update(leaving)
        try:
            sources = {paged: _storage.flat(paged.get()) for paged in leaving}
            self._writes.start(sources, fence, bank_id=self.bank, hold=True)
        except REFUSALS as error:
            self.leaving.difference_update(leaving)
            self._writes.note_refusal(error, sum(paged.size for paged in leaving))

    def _finish_writes(self) -> None:
        self._writes.wait()
        self.leaving.clear()  # a Ctrl-C may have left some there
