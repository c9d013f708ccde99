"""Small things that several helpers need."""

from __future__ import annotations

import contextlib
import gc
import re
from collections.abc import Iterable, Iterator
from typing import TypeVar

import torch

from mtier.bank_info import parse_size
from mtier.errors import MTierInvalidArgumentError, MTierUnsupportedError

T = TypeVar("T")

_NEARLY_EMPTY = 1 / 16


def require_recent_pytorch(helper: str) -> None:
    if torch.__version__ < "2.8":
        raise MTierUnsupportedError(
            f"{helper} needs PyTorch 2.8 or later, and this is {torch.__version__}. Upgrade it"
        )


def size_or_part(given: int | str, name: str) -> tuple[int, float]:
    """Bytes and 0 for a size, or 0 and a part of the whole for a percentage."""
    if not (isinstance(given, str) and "%" in given):
        return parse_size(given), 0
    percent = re.fullmatch(r"\s*([0-9]{1,3}(?:\.[0-9]*)?)\s*%\s*", given)
    if percent is None or float(percent[1]) > 100:
        raise MTierInvalidArgumentError(f'{name} is {given!r:.80}. Give a size, or "0%" to "100%"')
    return 0, float(percent[1]) / 100


def in_buckets(sized: Iterable[tuple[T, int]], most_bytes: float) -> list[list[T]]:
    """Splits the items into one bucket or more. A nearly empty bucket takes an item of any size.

    Otherwise a norm's weight between two large weights would leave the link idle for a whole turn.
    """
    buckets: list[list[T]] = [[]]
    filled = 0
    for item, size in sized:
        if size and filled > most_bytes * _NEARLY_EMPTY and filled + size > most_bytes:
            buckets.append([])
            filled = 0
        buckets[-1].append(item)
        filled += size
    return buckets


@contextlib.contextmanager
def overriding(owner: object, **values: object) -> Iterator[None]:
    """Gives some of an object's attributes other values for a while."""
    before = {name: vars(owner)[name] for name in values}
    try:
        vars(owner).update(values)
        yield
    finally:
        vars(owner).update(before)


def instances_of(kind: type[T]) -> list[T]:
    """All that exist. It is slow, and `isinstance` would wake every lazy proxy."""
    return [each for each in gc.get_objects() if issubclass(type(each), kind)]
