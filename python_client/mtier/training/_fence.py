"""Following every stream of a GPU.

A helper frees memory that PyTorch would have kept. Any stream may still be writing or reading it,
and no hook sees them all, so what leaves follows the whole GPU. But one of those streams may be
waiting for something that the program has yet to do, as NCCL's is after an early receive. So within
a step the host never waits for a fence without a limit.
"""

from __future__ import annotations

from collections.abc import Iterable

import torch

from mtier.errors import MTierUnsupportedError
from mtier.fence import Fence

_SLICE = 0.01
# In seconds. Meanwhile the GPU is idle.
_PATIENCE = 0.1

#: By GPU, the latest that was given up on. Until it ends, no later one can.
_held_up: dict[torch.device, Fence] = {}


class DeviceFence:
    def __init__(self, device: torch.device, patience: float) -> None:
        self._device = device
        self._patience = patience
        self._fence = Fence(device)
        #: What is queued on this follows it. With an old driver there is none, and it has ended.
        self.stream = self._fence.stream

    @staticmethod
    def make(device: torch.device, patience: float = _PATIENCE) -> DeviceFence | None:
        """None if nothing may leave now, as while a CUDA graph is being captured.

        `patience` is how many seconds to wait for other streams once the current one is idle.
        """
        try:
            if _is_held_up(device) and _held_up[device].stream is None:
                return None  # each more would take a thread
            fence = DeviceFence(device, patience)
            if fence.stream is None and not (fence.wait() and fence._fence.wait()):
                return None
        except MTierUnsupportedError:
            return None
        return fence

    def wait(self) -> bool:
        """False if another stream holds it up."""
        if self._fence.is_ready():
            return True
        if _is_held_up(self._device):
            return False
        if self._fence.wait(_SLICE):
            return True
        try:
            own = Fence(torch.cuda.current_stream(self._device))
        except MTierUnsupportedError:
            return False
        while not own.is_ready():
            if self._fence.wait(_SLICE):
                return True
        if self._fence.wait(self._patience):
            return True
        _held_up[self._device] = self._fence
        return False


def await_gpus(devices: Iterable[torch.device]) -> None:
    """With no limit, for a helper that will empty PyTorch's cache, which waits for the same."""
    for device in set(devices):
        if device.type == "cuda":
            Fence(device).wait()


def _is_held_up(device: torch.device) -> bool:
    return device in _held_up and not _held_up[device].is_ready()
