"""Waiting for every stream of a GPU, since no hook tells which streams use a tensor.

A helper frees memory that PyTorch would have kept, and any stream may still be using it. But a
stream may be blocked until the program does something more, as NCCL's is after an early receive.
So within a step the host waits for other streams only for a limited time.
"""

from __future__ import annotations

import functools

import torch

from mtier import _weak
from mtier.errors import MTierUnsupportedError
from mtier.fence import Fence
from mtier.training import _storage
from mtier.training._storage import Storage

_POLL_SECONDS = 0.01

#: By GPU, the latest fence that was given up on. No later one can end before it.
_blocked: dict[torch.device, Fence] = {}


def _is_blocked(device: torch.device) -> bool:
    return device in _blocked and not _blocked[device].is_ready()


class DeviceFence:
    """Follows the work now on every stream of a device. The CPU's has always ended."""

    def __init__(self, device: torch.device, patience: float) -> None:
        self._device = device
        self._patience = patience
        self._fence = Fence(device) if device.type == "cuda" else None
        #: Work on this stream follows the fence. With an old driver it is None, and `make` waits.
        self.stream = self._fence.stream if self._fence else None

    @staticmethod
    def make(device: torch.device, patience: float = 0.1) -> DeviceFence | None:
        """Returns None if nothing may leave the device now, as during a CUDA graph's capture.

        `patience` is how many seconds to wait for other streams once the current one is idle.
        """
        try:
            if _is_blocked(device) and _blocked[device].stream is None:
                return None  # with an old driver, each waiting fence takes a thread
            fence = DeviceFence(device, patience)
            return fence if fence.stream is not None or fence.wait() else None
        except MTierUnsupportedError:
            return None

    def wait(self) -> bool:
        """Returns False if another stream is blocked."""
        if (fence := self._fence) is None or fence.wait(0):
            return True
        if _is_blocked(self._device):
            return False
        if fence.wait(_POLL_SECONDS):
            return True
        try:
            current = Fence(torch.cuda.current_stream(self._device))
        except MTierUnsupportedError:
            return False
        while not current.is_ready():
            if fence.wait(_POLL_SECONDS):
                return True
        if fence.wait(self._patience):
            return True
        _blocked[self._device] = fence
        return False


class DeferredFrees:
    """Keeps what was loaded for a custom function's backward until no stream can be reading it.

    Such a function may read a saved tensor on the stream that allocated it, or on one recorded in
    the forward pass. PyTorch cannot say which those were. Its own functions use one stream.
    """

    def __init__(self) -> None:
        self._storages: set[Storage] = set()

    def add(self, storage: Storage) -> None:
        self._storages.add(storage)

    def release(self, *, held_too: bool = False) -> None:
        """Lets go of those that the program is done with; with `held_too`, of all."""
        done = [s for s in self._storages if held_too or not _storage.holders(s)]
        fences = {device: DeviceFence.make(device) for device in {s.device for s in done}}
        for storage in done:
            if (fence := fences[storage.device]) is None:
                continue
            if _storage.holders(storage):
                # It may yet be read. This fences the same stream just before PyTorch frees it.
                _weak.finalize(storage, functools.partial(DeviceFence.make, storage.device))
            if fence.stream is not None:
                _storage.flat(storage).record_stream(fence.stream)
            self._storages.remove(storage)
