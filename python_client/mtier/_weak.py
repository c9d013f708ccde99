"""Weak containers and finalizers that cannot swallow a Ctrl-C.

Those of `weakref` run Python code when an object goes, and what that code raises is dropped.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, TypeVar

from mtier._library import native

K = TypeVar("K")
V = TypeVar("V")


def finalize(value: object, function: Callable[[], object]) -> None:
    """Calls `function` just before `value` goes, unless Python is exiting.

    If Ctrl-C or `SystemExit` ends the call, it is made once more, and the program then gets that.
    """
    native.finalize(value, function)


class WeakValues(Generic[K, V]):
    """An entry goes when its value does."""

    __slots__ = ("__del__", "_entries")

    def __init__(self) -> None:
        self._entries: dict[K, weakref.ref[V]] = {}
        self.__del__ = self._entries.clear  # the callbacks refer to the dict, in a cycle

    def __len__(self) -> int:
        return len(self._entries)

    def __setitem__(self, key: K, value: V) -> None:
        self._entries[key] = weakref.ref(value, functools.partial(self._entries.pop, key))

    def get(self, key: K) -> V | None:
        reference = self._entries.get(key)
        return None if reference is None else reference()

    def discard(self, key: K) -> None:
        self._entries.pop(key, None)

    def keys(self) -> list[K]:
        return list(self._entries)

    def values(self) -> list[V]:
        return [value for each in self._entries.copy().values() if (value := each()) is not None]


class WeakSet(Generic[V]):
    """Its members are told apart by identity."""

    def __init__(self, members: Iterable[V] = ()) -> None:
        self._by_id: WeakValues[int, V] = WeakValues()
        for member in members:
            self.add(member)

    def __len__(self) -> int:
        return len(self._by_id)

    def __iter__(self) -> Iterator[V]:
        return iter(self._by_id.values())

    def __contains__(self, member: object) -> bool:
        return self._by_id.get(id(member)) is not None

    def add(self, member: V) -> None:
        self._by_id[id(member)] = member

    def discard(self, member: V) -> None:
        self._by_id.discard(id(member))
