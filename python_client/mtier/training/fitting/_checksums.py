"""Finds the writes that nothing announces, such as a native kernel's through a raw address."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from mtier import _torch
from mtier.training import _storage
from mtier.training._storage import Storage

_WORD = 8
# A sum of all words is the same in any order, so every so many are summed too.
_STRIDE = 61


@contextlib.contextmanager
def _unnoticed() -> Iterator[None]:
    with _torch.no_torch_functions(), _torch.outside_transforms(), _torch.outside_modes():
        yield


def _checksum(storage: Storage) -> torch.Tensor:
    flat, whole = _storage.flat(storage), storage.nbytes() // _WORD * _WORD
    words = flat[:whole].view(torch.int64)
    return torch.stack([part.sum() for part in (words, words[::_STRIDE], flat[whole:])])


class Checksums:
    """Compares each value's bytes when it is first seen, and when the program is done with it."""

    def __init__(self) -> None:
        #: By the value's number. Each storage is held, so that it is there to be compared.
        self.open: dict[int, tuple[Storage, torch.Tensor]] = {}
        self._differences: dict[int, torch.Tensor] = {}

    def begin(self, number: int, storage: Storage) -> None:
        if number not in self.open and number not in self._differences:
            with _unnoticed():
                self.open[number] = storage, _checksum(storage)

    def unused(self) -> list[int]:
        return [n for n, (storage, _) in self.open.items() if not _storage.holders(storage)]

    def end(self, number: int) -> Storage:
        storage, first = self.open.pop(number)
        with _unnoticed():
            self._differences[number] = _checksum(storage) - first
        return storage

    def changed(self) -> list[int]:
        """This waits for the device."""
        with _unnoticed():
            return [number for number, each in self._differences.items() if any(each.tolist())]
