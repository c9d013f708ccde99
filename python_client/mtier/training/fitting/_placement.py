"""Which weights and gradients stay within a limit. It knows nothing of PyTorch."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

# Sorting by multiples of this spreads equal tensors over the model, so work hides their copies.
_GOLDEN_RATIO = 0.6180339887498949
# Besides the tensor in use, so many of a typical size are on their way.
_IN_TRANSIT = 2


class Share(NamedTuple):
    """Of one kind of tensor."""

    #: The places of those that are streamed, and the size of the largest.
    streamed: frozenset[int]
    largest: int
    #: The bytes of those that stay.
    staying: int
    #: The bytes that the streamed ones may have in memory.
    allowance: int


class _Kind:
    """Its lists have an item for each number of tensors that stay."""

    def __init__(self, sizes: Sequence[int]) -> None:
        ascending, half = sorted(sizes), sum(sizes) / 2
        sums = itertools.accumulate(ascending)
        typical = next((size for size, total in zip(ascending, sums) if total >= half), 0)

        # Streaming a huge tensor saves no memory, and a small one costs a transfer for little.
        def rank(place: int) -> tuple[int, float]:
            size = sizes[place]
            return -size if size > typical else size, place * _GOLDEN_RATIO % 1

        self._order = sorted(range(len(sizes)), key=rank)
        ordered = [sizes[place] for place in self._order]
        self.staying = list(itertools.accumulate(ordered, initial=0))
        self.largest = list(itertools.accumulate(reversed(ordered), max, initial=0))[::-1]
        self.transit = [size + _IN_TRANSIT * min(size, typical) for size in self.largest]

    def share(self, count: int, allowance: int) -> Share:
        streamed = frozenset(self._order[count:])
        return Share(streamed, self.largest[count], self.staying[count], allowance)


class Placement:
    """A limit is spent on the weights first."""

    def __init__(self, weights: Sequence[int], gradients: Sequence[int]) -> None:
        self._kinds = _Kind(weights), _Kind(gradients)
        #: How many of each kind stay, from the most.
        self._choices = [(len(weights), count) for count in range(len(gradients), 0, -1)]
        self._choices += [(count, 0) for count in range(len(weights), -1, -1)]
        self.least = min(
            sum(weights) + sum(gradients), self._kinds[0].largest[0] + self._kinds[1].largest[0]
        )

    def within(self, limit: float, most_staying: float) -> tuple[Share, Share]:
        """Below `least`, it keeps to `least`."""
        weights, gradients = self._kinds
        for w, g in self._choices:
            staying = weights.staying[w] + gradients.staying[g]
            transit = weights.transit[w] + gradients.transit[g]
            if staying + transit <= limit and staying <= most_staying:
                break
        needed = weights.largest[w] + gradients.largest[g]
        part = max(min(limit - staying, 2 * transit) - needed, 0) / max(transit - needed, 1)

        def share(kind: _Kind, count: int) -> Share:
            extra = int(part * (kind.transit[count] - kind.largest[count]))
            return kind.share(count, kind.largest[count] + extra)

        return share(weights, w), share(gradients, g)
