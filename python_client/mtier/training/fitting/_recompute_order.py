"""Ranks what could be recomputed by the time that it costs for each byte that it saves."""

from __future__ import annotations

import math

from mtier.training.fitting._profile import Profile

# Each level may cost this much more for a byte than the one before.
_STEP = 2
_LEVELS = 10
# How many results that autograd does not save may lie between two that it does.
_LONGEST_CHAIN = 8


class _Ranking:
    def __init__(self, profile: Profile) -> None:
        self._values = profile.values
        self._operations = profile.operations
        used = {event.uses for event in profile.events}
        self._stored = {number for number, value in enumerate(self._values) if value.end}
        #: A saved value that is never used would hold its inputs for nothing.
        self._unused = self._stored - used
        self._dropped: set[int] = set()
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
                cost, chain = self._cost_to_make(product, price, _LONGEST_CHAIN)
                if cost < price * sum(self._values[each].size for each in group):
                    moves.append(move := [*group, *chain])
                    self._drop(move)
                    group = []
        return moves

    def _cost_to_make(self, number: int, price: float, depth: int) -> tuple[float, list[int]]:
        """Also returns the unsaved values that are better made again than stored."""
        value = self._values[number]
        if value.operation is None or not depth:
            return math.inf, []
        cost, chain = max(value.seconds - self._paid[value.operation], 0), []
        for each in set(self._operations[value.operation].inputs):
            if each in self._stored or each in self._dropped or not self._values[each].size:
                continue
            making, needed = self._cost_to_make(each, price, depth - 1)
            if making < (storing := price * self._values[each].size):
                chain += [each, *needed]
            cost += min(making, storing)
        return cost, chain

    def _drop(self, move: list[int]) -> None:
        self._dropped.update(move)
        self._stored.difference_update(move)
        for value in (self._values[number] for number in move):
            assert value.operation is not None
            self._paid[value.operation] = max(self._paid[value.operation], value.seconds)
            self._stored.update(set(self._operations[value.operation].inputs) - self._dropped)


def cheapest_first(profile: Profile, highest_price: float) -> list[list[list[int]]]:
    """Levels of moves, up to that many seconds a byte. Within a level, the earliest is first."""
    ranking = _Ranking(profile)
    levels = (ranking.level(highest_price / _STEP**below) for below in reversed(range(_LEVELS)))
    return list(filter(None, levels))
