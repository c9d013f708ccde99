"""Ranks what could be recomputed by the time that it costs for each byte that it saves."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Iterable

from mtier.training.fitting._profile import Profile

# Each level may cost this much more for a byte than the one before.
_STEP = 2
_LEVELS = 10
# How many results that autograd does not save may lie between two that it does.
_MOST_UNSAVED = 8


class _Ranking:
    def __init__(self, profile: Profile, longest: float) -> None:
        self._longest = longest
        self._values = profile.values
        self._operations = profile.operations
        used = {event.uses for event in profile.events}
        self._stored = {number for number, value in enumerate(self._values) if value.end}
        #: A saved value that is never used would hold its inputs for nothing.
        self._unused = self._stored - used
        #: For each dropped value, its *chain*: all that are made from one another with it.
        self._dropped: dict[int, set[int]] = {}
        self._neighbours: dict[int, set[int]] = collections.defaultdict(set)
        for inputs, products in self._operations.values():
            for one, other in itertools.product(inputs, products.values()):
                self._neighbours[one].add(other)
                self._neighbours[other].add(one)
        #: For each operation, the part of its time that is spent on dropped values already.
        self._paid = dict.fromkeys(self._operations, 0.0)

    def level(self, price: float) -> list[list[int]]:
        """Drops what costs less than `price` seconds a byte. Returns the values of each move."""
        moves = []
        for operation in self._operations.values():
            group: list[int] = []
            # An operation can stop early, so what it makes first is cheaper than the rest.
            for product in operation.products.values():
                value = self._values[product]
                is_saved = product in self._stored and product not in self._unused
                if not (is_saved and value.size) or value.operation is None:
                    continue
                group.append(product)
                cost, unsaved = self._cost_to_make(product, price, _MOST_UNSAVED)
                if cost < price * self._bytes(group) and self._drop(move := [*group, *unsaved]):
                    moves.append(move)
                    group = []
        return moves

    def _bytes(self, numbers: Iterable[int]) -> int:
        return sum(self._values[number].size for number in numbers)

    def _cost_to_make(self, number: int, price: float, depth: int) -> tuple[float, list[int]]:
        """Also returns the unsaved values that are better made again than stored."""
        value = self._values[number]
        if value.operation is None or not depth:
            return math.inf, []
        cost, unsaved = max(value.seconds - self._paid[value.operation], 0), []
        for each in set(self._operations[value.operation].inputs):
            if each in self._stored or each in self._dropped or not self._values[each].size:
                continue
            making, needed = self._cost_to_make(each, price, depth - 1)
            if making < (storing := price * self._values[each].size):
                unsaved += [each, *needed]
            cost += min(making, storing)
        return cost, unsaved

    def _drop(self, move: list[int]) -> bool:
        """Returns False, and does nothing, if its chain would be too long."""
        chain = set(move)
        for neighbour in set().union(*(self._neighbours[number] for number in move)):
            if neighbour not in chain:
                chain.update(self._dropped.get(neighbour, ()))
        if self._bytes(chain) > self._longest:
            return False
        self._dropped.update(dict.fromkeys(chain, chain))
        self._stored.difference_update(move)
        for value in (self._values[number] for number in move):
            assert value.operation is not None
            self._paid[value.operation] = max(self._paid[value.operation], value.seconds)
            inputs = self._operations[value.operation].inputs
            self._stored.update(each for each in inputs if each not in self._dropped)
        return True


def cheapest_first(profile: Profile, highest_price: float, longest: float) -> list[list[list[int]]]:
    """Levels of moves, up to that many seconds a byte. Within a level, the earliest is first.

    No chain of dropped values has more than `longest` bytes.
    """
    ranking = _Ranking(profile, longest)
    levels = (ranking.level(highest_price / _STEP**below) for below in reversed(range(_LEVELS)))
    return list(filter(None, levels))
