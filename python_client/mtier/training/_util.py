"""Small things that several helpers need."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import TypeVar

import torch

from mtier.errors import MTierUnsupportedError

T = TypeVar("T")

_NEARLY_EMPTY = 1 / 16


def require_recent_pytorch(helper: str) -> None:
    if torch.__version__ < "2.8":
        raise MTierUnsupportedError(
            f"{helper} needs PyTorch 2.8 or later, and this is {torch.__version__}. Upgrade it"
        )


def in_buckets(sized: Iterable[tuple[T, int]], most_bytes: int) -> list[list[T]]:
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
