"""The memory that an optimizer's step takes, besides what is in memory before it."""

from __future__ import annotations

from typing import NamedTuple

from mtier.training._optimizer_offloader import default_bucket

# A step makes at most so many temporaries of a parameter's size at a time.
_TEMPORARIES = 3
_LEAST_BUCKET = 4 << 10
_MOST_BUCKETS = 2048
# With this share for a bucket, the copies of a step take up to half of the memory.
_BUCKETS_IN_MEMORY = 32


def _power_of_two(size: float) -> int:
    """Each change of a bucket's size cuts the state into other slices, so there are few sizes."""
    return 1 << max(int(size), _LEAST_BUCKET).bit_length() - 1


class Buckets(NamedTuple):
    size: int
    #: Whether one loads, and another leaves, while a third steps.
    overlap: bool


class StepMemory(NamedTuple):
    #: The bytes of the parameters that step, and of the largest that cannot be sliced.
    total: int
    largest_whole: int
    #: The bytes of the largest parameter whose weight or gradient is paged.
    largest_paged: int
    #: The bytes of state that are loaded or made for each byte of a parameter.
    state: float = 0

    def needed(self, buckets: Buckets) -> float:
        copies = 3 if buckets.overlap else 1
        turn = max(min(buckets.size, self.total), self.largest_whole)
        # A gradient does not leave again.
        operands = (2 * copies - buckets.overlap) * max(turn, self.largest_paged)
        return turn * (_TEMPORARIES + copies * self.state) + operands * (self.largest_paged > 0)

    def at_once(self) -> float:
        return self.needed(Buckets(self.total, overlap=False))

    def least(self) -> float:
        """For a step that moves nothing, in few enough buckets."""
        return self.needed(Buckets(default_bucket(self.total), overlap=False))

    def preferred(self, capacity: float) -> Buckets:
        """For a step that moves state, if `capacity` bytes could be made free for it."""
        most = min(default_bucket(self.total), capacity / _BUCKETS_IN_MEMORY)
        return Buckets(_power_of_two(most), overlap=True)

    def within(self, room: float, capacity: float) -> Buckets:
        """The fastest that fit in `room`, or else the smallest."""
        moves = self.state or self.largest_paged
        most = self.preferred(capacity).size if moves else _power_of_two(self.total)
        smallest = min(_power_of_two(self.total / _MOST_BUCKETS), most)
        sizes = [most >> shift for shift in range((most // smallest).bit_length())]
        choices = [Buckets(size, overlap=True) for size in sizes[:3]]
        choices += [Buckets(size, overlap=False) for size in sizes]
        least = self.needed(choices[-1])
        return next(each for each in choices if self.needed(each) <= max(room, least))
