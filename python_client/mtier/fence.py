"""Following the work that is queued on a GPU."""

from __future__ import annotations

import torch

from mtier import _client, _cuda, _transfer
from mtier._library import native
from mtier.errors import MTierInvalidArgumentError


class Fence:
    """Ends with the work that is now queued on every stream of a GPU, or on one stream.

        remote = mtier.offload(tensor, non_blocking=True, stream=mtier.Fence(tensor.device).stream)

    Raises:
        MTierUnsupportedError: A CUDA graph is being captured, and this would spoil it.
    """

    def __init__(self, after: _cuda.DeviceRef | _cuda.StreamRef) -> None:
        if isinstance(after, torch.Stream):
            stream = _cuda.raw_stream(after.device, _cuda.checked_stream(after))
            self._transfer = native.fence(_client.current(), [stream], None)
        elif (device := _cuda.resolve(after)).type == "cuda":
            stream = _cuda.raw_stream(device, torch.cuda.current_stream(device))
            self._transfer = native.fence_device(stream)
        else:
            raise MTierInvalidArgumentError("the CPU has no streams. Give a GPU, or a CUDA stream")

    @property
    def stream(self) -> torch.cuda.Stream | None:
        """Work on this follows the fence. Before CUDA 12.5 a whole GPU's has none: call `wait`."""
        carrier = self._transfer.stream()
        return None if carrier is None else _cuda.stream_at(*carrier)

    def is_ready(self) -> bool:
        """Whether it has ended. Never raises."""
        return self._transfer.ended()

    def wait(self, timeout: float | None = None) -> bool:
        """Returns True once it has ended, or False after `timeout` seconds."""
        if not self._transfer.settle(_transfer.deadline_after(timeout)):
            return False
        self._transfer.wait()
        return True
