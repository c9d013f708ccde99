"""The tensor that a non-blocking write reads, while the program goes on.

PyTorch's copy-on-write storages cannot keep its values. They give the writer a new address, which
leaves NumPy, DLPack and CUDA graphs with freed memory. So its version counter is watched instead.
"""

from __future__ import annotations

import collections
import math
import threading

import torch

from mtier import _cuda, _in_use, _layout, _torch
from mtier._library import native
from mtier.errors import MTierDataLossError

#: The main thread's sources whose writes another thread has seen end.
_ended: collections.deque[Source] = collections.deque()


def can_watch(given: object, tensor: torch.Tensor) -> bool:
    """Whether version counters tell of writes to `tensor`, the plain form of `given`, alone."""
    return (
        (type(given) in _layout.PLAIN_TYPES or _layout.is_distributed(given))
        and not tensor.is_inference()
        and tensor.numel() * tensor.element_size() == tensor.untyped_storage().nbytes()
    )


def _version_counter(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor with the same one, and none of the memory."""
    with _torch.inference_mode(False):
        hollow = tensor.detach()
        nothing = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        setattr(hollow, _torch.LOCAL_SHARD if _layout.is_distributed(tensor) else "data", nothing)
    return hollow


def copy_now(target: torch.Tensor, source: torch.Tensor) -> None:
    """After the work on every stream that may use either, and ready for any stream."""

    def await_gpus() -> None:
        for tensor in (target, source):
            if tensor.is_cuda or (_cuda.in_use() and tensor.is_pinned()):
                device = tensor.device if tensor.is_cuda else _cuda.likeliest_gpu()
                native.fence_device(_cuda.raw_stream(device)).wait()

    await_gpus()
    _layout.copy(target, source)
    await_gpus()


class Source:
    """It is watched until the write has ended, and kept until the write has succeeded."""

    def __init__(
        self,
        transfer: native.Transfer,
        tensor: torch.Tensor,
        given: torch.Tensor | None,
        fallible: bool,
        left_to_allocator: bool,
    ) -> None:
        """`given` is what the program passed for `tensor`, or None if that is a temporary."""
        self.transfer = transfer
        self._left_to_allocator = left_to_allocator
        self._kept = tensor.detach() if fallible else None
        self._rescued = self._changed = False
        self._storage = _in_use.storage_id(given)
        self._thread = threading.get_ident()
        self._versions: list[tuple[torch.Tensor, int]] = []
        if given is not None:
            # A write to a DTensor does not count in its shard, nor the other way round.
            watched = [tensor, given] if _layout.is_distributed(given) else [tensor]
            self._versions = [(_version_counter(each), _torch.version(each)) for each in watched]

    def note_end(self, succeeded: bool) -> None:
        """On whichever thread sees it."""
        if succeeded:
            self._kept = None
        if self.may_fail():
            return
        # An operation is counted only once it is done, so another thread may miss one under way.
        if not self._versions or self._thread == threading.get_ident():
            self._stop_watching()
        elif self._thread == threading.main_thread().ident:
            _ended.append(self)
            native.call_on_main_thread(_stop_watching_ended)

    def _stop_watching(self) -> None:
        changed = any(_torch.version(counter) != version for counter, version in self._versions)
        # If another thread has stopped meanwhile, the write that was seen here may be a later one.
        if changed and self._versions:
            self._changed = True
        self._versions = []
        _in_use.remove(self)

    def allow_read_into(self, target: torch.Tensor) -> None:
        """A read of its own block follows the write, so it may overwrite the program's tensor."""
        if self._storage == _in_use.storage_id(target):
            self._stop_watching()

    def is_over(self) -> bool:
        """Once the program has been told so, it may change its tensor."""
        ended = self.transfer.ended()
        if ended and self._versions and not self.may_fail():
            self._stop_watching()
        return ended

    def may_fail(self) -> bool:
        """Whether the write has failed, or still can."""
        return self._kept is not None

    def is_stored(self) -> bool:
        """Whether the block is known to have the values at the call."""
        return self.is_over() and not (self._changed or self.may_fail())

    def let_go(self, *, freeing: bool) -> None:
        if not (freeing and self._left_to_allocator):
            self.transfer.settle(math.inf)
        if (kept := self._kept) is not None and not self._rescued:
            own = torch.empty_strided(kept.shape, kept.stride(), dtype=kept.dtype, device=_cuda.CPU)
            copy_now(own, kept)
            self._kept, self._rescued = own, True
        self._stop_watching()

    def finish(self) -> torch.Tensor | None:
        """Waits for the write. Returns the values if it has failed, and raises if they are lost."""
        self.let_go(freeing=False)
        if self._changed:
            raise MTierDataLossError(
                "the tensor was changed in place while its non-blocking offload was still reading "
                "it, so its values at the call are lost. Call wait() before changing it, or "
                "offload a clone"
            )
        return self._kept


def _stop_watching_ended() -> None:
    """Takes all that are due, since Python keeps only a few calls for the main thread."""
    while _ended:
        _ended.popleft()._stop_watching()
