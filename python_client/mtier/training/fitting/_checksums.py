"""Finds the writes that nothing announces, such as a native kernel's through a raw address."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator

import torch

from mtier import _torch
from mtier.training import _storage
from mtier.training._storage import Storage

_WORD = 8


@contextlib.contextmanager
def _unnoticed() -> Iterator[None]:
    with _torch.no_torch_functions(), _torch.outside_transforms(), _torch.outside_modes():
        yield


def _checksum(storage: Storage) -> torch.Tensor:
    """From the sums of its words by rows and by columns, so that their order counts."""
    flat, count = _storage.flat(storage), storage.nbytes() // _WORD
    width = math.isqrt(count) | 1  # an even number of changed signs would add up to nothing
    whole = count // width * width * _WORD
    words = flat[:whole].view(torch.int64).view(count // width, width)
    sums = torch.cat([words.sum(0), words.sum(1), flat[whole:].long()])
    factors = torch.arange(1, 2 * len(sums), 2, device=sums.device)
    return ((sums ^ (sums >> 29)) * factors).sum()  # shifted, or high bits would overflow away


class Checksums:
    """Compares each value's bytes when it is first seen, and when the program is done with it."""

    def __init__(self) -> None:
        #: By the value's number. Each storage is held, so that it is there to be compared.
        self.open: dict[int, tuple[Storage, torch.Tensor]] = {}
        #: Those of `open` that the program may let go of. Weights are too many to keep asking.
        self._passing: dict[int, Storage] = {}
        self._differences: dict[int, torch.Tensor] = {}

    def begin(self, number: int, storage: Storage, *, is_weight: bool) -> None:
        if number not in self.open and number not in self._differences:
            with _unnoticed():
                self.open[number] = storage, _checksum(storage)
            if not is_weight:
                self._passing[number] = storage

    def unused(self) -> list[int]:
        return [n for n, storage in self._passing.items() if not _storage.holders(storage)]

    def end(self, number: int) -> Storage:
        storage, first = self.open.pop(number)
        self._passing.pop(number, None)
        with _unnoticed():
            self._differences[number] = _checksum(storage) - first
        return storage

    def changed(self) -> list[int]:
        """This waits for the device."""
        with _unnoticed():
            return [number for number, each in self._differences.items() if each.item()]
