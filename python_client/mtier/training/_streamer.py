"""Loads weights ahead of their use, by the order in which they were used before."""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Iterable, Sequence

import torch

from mtier import _torch
from mtier.bank_info import BankRef
from mtier.errors import MTierError
from mtier.training import _allocator, _pages
from mtier.training._pager import PagedStorage, Pager
from mtier.training._storage import Storage

# Bounds what is learnt from a model whose order is never the same.
_PAIRS_FOR_EACH = 16


class Streamer(Pager):
    """Weights are mostly read, so they keep their room in the bank, and a write goes there at once.

    They are known by numbers, which follow the model's own order and then that of first use.
    """

    def __init__(self, bank: BankRef) -> None:
        super().__init__(bank, "some weights stay resident")
        self._numbers: weakref.WeakKeyDictionary[PagedStorage, int] = weakref.WeakKeyDictionary()
        self._weights: weakref.WeakValueDictionary[int, PagedStorage] = (
            weakref.WeakValueDictionary()
        )
        self._counter = itertools.count()
        #: How many the model had, whose numbers are the order to expect until one has been seen.
        self._expected = 0
        #: What followed each pair. A pair tells backward from forward, and a tie's two uses.
        self._follows: dict[tuple[int, int], int] = {}
        self._latest = (-1, -1)
        self._loaded: weakref.WeakSet[PagedStorage] = weakref.WeakSet()

    def expect(self, order: Iterable[PagedStorage]) -> None:
        self._numbers.clear()
        self._weights.clear()
        self._follows.clear()
        self._counter, self._latest = itertools.count(), (-1, -1)
        self._expected = len({self._number(paged) for paged in order})

    def use(self, used: Sequence[PagedStorage]) -> list[Storage]:
        """For one operation, to read. The others that were used before it leave memory."""
        with self.lock:
            needed = [paged if paged.cast is None else paged.cast.source for paged in used]
            self._settle(needed)
            for paged in needed:
                paged.offered = False
                self._note(self._number(paged))
            wanted = dict.fromkeys([*needed, *self._guess()])
            for paged in set(self._loaded) - wanted.keys():
                paged.drop()
            self._loaded = weakref.WeakSet(wanted)
            if self._resident:
                self.trim(0, needed)
                self._land()
            # If there is no memory to spare, or a read fails, the use itself will say so.
            with contextlib.suppress(MTierError, torch.cuda.OutOfMemoryError):
                for paged in needed:
                    paged.start_loading()
                self._load_ahead([p for p in wanted if p not in needed and p.memory is None])
            try:
                return [paged.get() for paged in used]
            except torch.cuda.OutOfMemoryError:
                for paged in wanted.keys() - needed:
                    paged.evict()
                return [paged.get() for paged in used]

    def take(self, paged: PagedStorage) -> Storage:
        """For good, so in memory like any other tensor's."""
        with self.lock:
            self._settle([paged])
            if paged.memory is None and (remote := paged.remote) is not None:
                target = remote.prefetch(_pages.lasting_target(remote, paged.device), reuse=True)
                self.keep(paged, target.untyped_storage())
            elif paged.mapped and not paged.is_viewed():
                self.keep(paged, paged.get().clone())  # type: ignore[no-untyped-call]
            return self.own([paged])[0]

    def after_write(self) -> None:
        super().flush()

    def flush(self) -> None:
        with self.lock:
            while self._loaded:
                self._loaded.pop().drop()
            super().flush()

    @staticmethod
    def _load_ahead(coming: list[PagedStorage]) -> None:
        """As far as that leaves room for the operations in between."""
        for device in {paged.device for paged in coming}:
            there = [paged for paged in coming if paged.device == device]
            loaded = sum(paged.size for paged in there if paged.is_loaded())
            spare = _allocator.allowance(_allocator.room(device) + loaded)
            for paged in there:
                spare -= paged.size
                if spare >= 0:
                    paged.start_loading()
                else:
                    paged.evict()

    def _number(self, paged: PagedStorage) -> int:
        if paged not in self._numbers:
            self._numbers[paged] = number = next(self._counter)
            self._weights[number] = paged
        return self._numbers[paged]

    def _note(self, number: int) -> None:
        if number != self._latest[1]:
            if len(self._follows) > _PAIRS_FOR_EACH * len(self._weights):
                self._follows.clear()
            self._follows[self._latest] = number
            self._latest = self._latest[1], number

    def _guess(self) -> list[PagedStorage]:
        step = -1 if _torch.backward_id() >= 0 else 1
        coming: list[PagedStorage] = []
        pair, room = self._latest, self.window
        for _ in range(len(self._weights) - 1):
            if room <= 0:
                break
            number = self._follows.get(pair, (pair[1] + step) % max(self._expected, 1))
            pair = pair[1], number
            if (paged := self._weights.get(number)) is not None:
                coming.append(paged)
                room -= paged.size
        return coming
