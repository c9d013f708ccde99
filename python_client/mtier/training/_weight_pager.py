"""Loads weights ahead of their use, by the order in which they were used before."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterable, Iterator, Sequence

from mtier import _torch
from mtier._weak import WeakSet
from mtier.bank_info import BankRef
from mtier.training import _mapped_memory, _memory
from mtier.training._pager import PagedStorage, Pager
from mtier.training._storage import Storage
from mtier.training._transfers import first_bytes, load
from mtier.training.stats import TransferStats

# Bounds what is learnt from a model whose order is never the same.
_PAIRS_PER_WEIGHT = 16

_Weight = weakref.ref[PagedStorage]


class UseOrder:
    """Predicts which weights come next. Until it has seen them used, it uses the model's order."""

    def __init__(self, weights: Iterable[PagedStorage] = ()) -> None:
        self._order = list(map(weakref.ref, weights))
        self._places = {weight: place for place, weight in enumerate(self._order)}
        #: What followed each pair. A pair tells backward from forward, and a tie's two uses apart.
        self._follows: dict[tuple[_Weight | None, _Weight | None], _Weight] = {}
        self._latest: tuple[_Weight | None, _Weight | None] = None, None

    def note_use(self, paged: PagedStorage) -> None:
        if (weight := weakref.ref(paged)) != self._latest[1]:
            hash(weight)  # a weak reference can be hashed only if it was while its target lived
            if len(self._follows) > _PAIRS_PER_WEIGHT * len(self._order):
                self._follows.clear()
            self._follows[self._latest] = weight
            self._latest = self._latest[1], weight

    def coming(self) -> Iterator[PagedStorage]:
        step = -1 if _torch.backward_id() >= 0 else 1
        before, weight = self._latest
        for _ in range(len(self._order) - 1):
            place = self._places.get(weight, -1) if weight else -1
            neighbour = self._order[(place + step) % len(self._order)]
            before, weight = weight, self._follows.get((before, weight), neighbour)
            if (paged := weight()) is not None:
                yield paged


class WeightPager(Pager):
    """A weight keeps its room in the bank while it is read. `window` is how far it loads ahead."""

    def __init__(
        self, bank: BankRef, kind: str = "weights", stats: TransferStats | None = None
    ) -> None:
        super().__init__(bank, f"some {kind} stay resident", stats)
        self.order = UseOrder()
        #: The bytes of writes that may be under way between operations.
        self.behind = 0
        #: It loads nothing ahead that would take all that it holds past this.
        self.most_bytes = math.inf
        self._loaded: WeakSet[PagedStorage] = WeakSet()

    def use(self, used: Sequence[PagedStorage]) -> list[Storage]:
        """For one operation, to read. The weights of earlier operations leave memory."""
        with self.lock:
            needed = [paged if paged.cast is None else paged.cast.source for paged in used]
            self._prepare(needed)
            for paged in needed:
                paged.write_tried = False
                self.order.note_use(paged)
            spare = max(self.most_bytes - sum(paged.size for paged in needed), 0)
            if self._resident:
                self.write_back(min(self.behind, spare), needed)
            coming = self._coming(needed, spare - self._writes.pending_bytes())
            for paged in set(self._loaded).difference(needed, coming):
                paged.evict()
            self._loaded = WeakSet(needed + coming)
            return load(used, coming)

    def _coming(self, needed: list[PagedStorage], spare: float) -> list[PagedStorage]:
        coming = []
        for paged in dict.fromkeys(first_bytes(self.order.coming(), self.window)):
            if paged not in needed and (spare := spare - paged.size) >= 0:
                coming.append(paged)
        return coming

    def allow(self, most_bytes: int, largest: int) -> None:
        """Loads ahead and writes behind within `most_bytes`. `largest` is its largest storage."""
        self.most_bytes = self.window = most_bytes
        self.behind = max(most_bytes - largest, 0)

    def foreach_bytes(self) -> float:
        return min(self.window, self.most_bytes / 3)  # one part loads, and one leaves, meanwhile

    def held(self) -> int:
        loaded = (paged for paged in self._loaded if paged.memory is None and paged.is_loaded())
        return super().held() + sum(paged.size for paged in loaded)

    def take(self, paged: PagedStorage) -> Storage:
        """Loads it for good, into memory like any other tensor's."""
        with self.lock:
            self._prepare([paged])
            if paged.memory is None and (remote := paged.remote) is not None:
                target = remote.prefetch(_memory.lasting_target(remote, paged.device), reuse=True)
                self.set_memory(paged, target.untyped_storage())
            elif _mapped_memory.is_mapping(paged.memory) and not paged.is_viewed():
                self.set_memory(paged, paged.get().clone())  # type: ignore[no-untyped-call]
            return self.load_for_writing([paged])[0]

    def after_write(self) -> None:
        if self.behind:  # the latest stays, since the next operation may write it again
            self.write_back(self.behind, self._resident.values()[-1:])
        else:
            super().flush()

    def flush(self) -> None:
        with self.lock:
            for paged in self._loaded:
                paged.evict()
            super().flush()
