"""Following the work that is queued on a GPU."""

from __future__ import annotations

import torch

from mtier import _client, _cuda, _transfer
from mtier.errors import MTierInvalidArgumentError


class Fence:
    """Ends with the work that is now queued on every stream of a GPU, or on one stream.

        remote = mtier.offload(tensor, non_blocking=True, stream=mtier.Fence(tensor.device).stream)

    Raises:
        MTierUnsupportedError: A CUDA graph is being captured, and this would spoil it.
    """

    def __init__(self, after: _cuda.DeviceRef | _cuda.StreamRef) -> None:
        if isinstance(after, torch.Stream):
            self._transfer = _transfer.fence(_client.current(), [_cuda.checked_stream(after)], ())
        elif (device := _cuda.resolve(after)).type == "cuda":
            self._transfer = _transfer.fence_device(torch.cuda.current_stream(device))
        else:
            raise MTierInvalidArgumentError("the CPU has no streams. Give a GPU, or a CUDA stream")

    @property
    def stream(self) -> torch.cuda.Stream | None:
        """Work on this follows the fence. Before CUDA 12.5 a whole GPU's has none: call `wait`."""
        return self._transfer.stream()

    def is_ready(self) -> bool:
        """Whether it has ended. Never raises."""
        return self._transfer.ended()

    def wait(self, timeout: float | None = None) -> bool:
        """Returns True once it has ended, or False after `timeout` seconds."""
        return self._transfer.wait(_transfer.deadline_after(timeout))
