"""Freeing what came back for backward only when no stream can be reading it.

In backward, a custom function may read a saved tensor on the stream that allocated it, or on one
recorded in the forward pass. PyTorch cannot say which streams those were, so the copy is freed
behind all of them. PyTorch's own functions use one stream, and need none of this.
"""

from __future__ import annotations

import weakref

from mtier import _torch
from mtier.training import _storage
from mtier.training._fence import DeviceFence
from mtier.training._storage import Storage


def _free_behind(storage: Storage, fence: DeviceFence) -> None:
    if _storage.holders(storage):
        # It may yet be read. This runs just before PyTorch frees it, and fences the same stream.
        weakref.finalize(storage, DeviceFence.make, storage.device).atexit = False
    if fence.stream is not None:
        _storage.flat(storage).record_stream(fence.stream)


class UnseenReaders:
    def __init__(self) -> None:
        self._storages: dict[int, Storage] = {}

    def note(self, storage: Storage) -> None:
        """It is about to be given to the function that backward is running."""
        if _torch.in_custom_backward():
            self._storages[_torch.storage_key(storage)] = storage

    def release(self, *, held_too: bool = False) -> None:
        """Lets go of those that the program is done with; with `held_too`, of all."""
        done = [s for s in self._storages.values() if held_too or not _storage.holders(s)]
        for device in {storage.device for storage in done}:
            if (fence := DeviceFence.make(device)) is None:
                continue
            for storage in done:
                if storage.device == device:
                    _free_behind(storage, fence)
                    del self._storages[_torch.storage_key(storage)]
