"""Transfers under way, and the tensors that must live until they end.

libmtier knows only addresses. If a tensor were freed under a copy, PyTorch would hand its memory to
the next one, so each transfer holds its tensors, and a thread lets go of them when it has ended.
Or it leaves them to PyTorch's allocator, which can wait for them when it runs out of memory.
"""

from __future__ import annotations

import atexit
import collections
import contextlib
import ctypes
import math
import numbers
import os
import threading
import time
from collections.abc import Callable, Sequence
from ctypes import byref, c_int64, c_size_t, c_void_p

import torch

from mtier import _abi, _cuda, _dtypes, _kernel_abi
from mtier._client import Client
from mtier.errors import MTierInvalidArgumentError

# A wait returns to Python this often, for Ctrl-C.
_SLICE = 0.1
# In seconds; a longer time-out may not fit a float.
_LONGEST = 1e18
# The keeper polls, since a wait would spin on the driver's lock beside the training thread.
_POLL = 0.002
# It looks at the oldest transfers, and this seldom at those behind one that is held up.
_POLLS_BETWEEN_SWEEPS = 25


def deadline_after(timeout: float | None) -> float:
    """By `time.monotonic`."""
    if timeout is None:
        return math.inf
    if not (isinstance(timeout, numbers.Real) and timeout >= 0):
        raise MTierInvalidArgumentError(f"timeout is {timeout!r:.80}. Give seconds, or None")
    return time.monotonic() + float(min(timeout, _LONGEST))


class Transfer:
    __slots__ = ("copied_bytes", "handle", "lib", "on_host", "spare", "tensors", "watchers")

    def __init__(self, lib: ctypes.CDLL, device: int, tensors: object) -> None:
        self.lib = lib
        #: Whether the host carries it out, so that no stream can wait for it.
        self.on_host = device == _abi.HOST
        self.tensors = tensors
        self.spare: object = None
        #: Each is told whether it succeeded, at least once, by whoever sees it end.
        self.watchers: Sequence[Callable[[bool], None]] = ()
        #: Of the temporaries that keep its sources' values.
        self.copied_bytes = 0
        self.handle = c_void_p()

    def __del__(self, leak: Callable[[object], object] = _abi.LEAK) -> None:
        if not getattr(self, "handle", None):  # an interrupt may have cut __init__ short
            return
        # The keeper lets go early only at exit, or never had it if the start was interrupted.
        if self.tensors:
            leak(self.tensors)
        self.lib.mtier_transfer_release(self.handle)

    def _status(self, seconds: float) -> int:
        status: int = self.lib.mtier_transfer_wait(self.handle, c_int64(int(seconds * 1e6)))
        if status != _abi.TIMEOUT:
            self.note_end(succeeded=not status)
        return status

    def note_end(self, *, succeeded: bool) -> None:
        for watcher in self.watchers:
            watcher(succeeded)
        self.tensors, self.watchers = None, ()
        if succeeded:
            self.spare = None

    def keep_unless_it_succeeds(self, spare: object) -> None:
        """For the source of a write, which may be the only copy."""
        self.spare = spare
        if self.tensors is None:  # nobody else will look again
            self._status(0)

    def stream(self) -> _cuda.Stream | None:
        """The one that carries it out, unless the host does."""
        packed = ctypes.create_string_buffer(_abi.STREAM.size)
        _abi.check(self.lib.mtier_transfer_stream(self.handle, packed))
        handle, device = _abi.STREAM.unpack(packed.raw)
        return None if device == _abi.HOST else _cuda.stream_at(handle, device)

    def leave_to_allocator(self, tensors: Sequence[torch.Tensor]) -> None:
        """Stops holding anything, if PyTorch can free all of `tensors` in stream order."""
        if self.on_host or not all(map(_cuda.frees_in_stream_order, tensors)):
            return
        if self.tensors is not None and (stream := self.stream()) is not None:
            for tensor in tensors:
                tensor.record_stream(stream)
            self.tensors, self.spare = (), None

    def is_left_to_allocator(self) -> bool:
        return self.tensors == ()

    def is_held(self) -> bool:
        """Whether it is under way, and there is something to do once it has ended."""
        return bool(self.tensors or self.watchers) and not self.ended()

    def ended(self) -> bool:
        """Whether it is over, well or badly."""
        return self.tensors is None or self._status(0) != _abi.TIMEOUT

    def succeeded(self) -> bool:
        return self._status(0) == 0

    def settle(self, deadline: float = math.inf) -> int:
        """Its status, or TIMEOUT if it is still under way at `deadline`, by `time.monotonic`."""
        while True:
            left = max(deadline - time.monotonic(), 0)
            status = self._status(min(left, _SLICE))
            if status != _abi.TIMEOUT or left <= _SLICE:
                return status

    def wait(self, deadline: float = math.inf) -> bool:
        """False if it is still under way at `deadline`. Raises if it failed."""
        status = self.settle(deadline)
        if status != _abi.TIMEOUT:
            _abi.check(status)
        return status != _abi.TIMEOUT

    def precede(self, stream: _cuda.Stream) -> None:
        _abi.check(self.lib.mtier_transfer_precede(self.handle, _cuda.pack([stream])))


def start(
    client: Client,
    function: str,
    spans: bytes,
    *,
    device: int,
    streams: Sequence[_cuda.Stream],
    tensors: object,
    inline: bool,
    cast: _dtypes.Cast = _dtypes.NO_CAST,
    watchers: Sequence[Callable[[bool], None]] = (),
) -> Transfer:
    """Starts mtier_write or mtier_read."""
    after = _cuda.pack(streams)
    options = _abi.TRANSFER_OPTIONS.pack(
        _abi.TRANSFER_OPTIONS.size,
        _abi.INLINE if inline else 0,
        ctypes.cast(after, c_void_p).value if after else 0,  # type: ignore[arg-type]
        len(after) // _abi.STREAM.size,
        device,
        *cast,
    )
    if cast[0] and device != _abi.HOST:
        _kernel_abi.load_pytorchs_nvrtc()
    transfer = Transfer(client.lib, device, tensors)
    transfer.watchers = watchers
    count = c_size_t(len(spans) // _abi.SPAN.size)
    call = getattr(client.lib, function)
    _abi.check(call(client.handle, spans, count, options, byref(transfer.handle)))
    if transfer.handle:
        _keeper.add(transfer)
    else:  # it is already done
        transfer.note_end(succeeded=True)
    return transfer


def fence(client: Client, streams: Sequence[_cuda.Stream], tensors: object) -> Transfer:
    """A transfer of nothing, which ends with the work now on `streams`."""
    device = streams[0].device.index
    return start(
        client, "mtier_read", b"", device=device, streams=streams, tensors=tensors, inline=False
    )


def fence_device(stream: _cuda.Stream) -> Transfer:
    """A transfer of nothing, which ends with the work now on every stream of that one's GPU."""
    transfer = Transfer(_abi.library(), stream.device.index, ())
    _abi.check(transfer.lib.mtier_fence_device(_cuda.pack([stream]), byref(transfer.handle)))
    return transfer


class _Keeper:
    def __init__(self) -> None:
        self._transfers: collections.deque[Transfer] = collections.deque()
        self._added = threading.Event()
        self._stopping = False
        self._starting = threading.Lock()
        self._thread: threading.Thread | None = None

    def add(self, transfer: Transfer) -> None:
        self._transfers.append(transfer)
        if not self._added.is_set():
            self._added.set()
        if self._thread is None:
            self._start()

    def copied_bytes(self) -> int:
        return sum(each.copied_bytes for each in self._transfers.copy() if each.tensors is not None)

    def _start(self) -> None:
        # Without a thread, tensors are let go when their transfers are waited for.
        with self._starting, contextlib.suppress(RuntimeError):
            if self._thread is None and not self._stopping:
                thread = threading.Thread(target=self._run, name="mtier-keeper", daemon=True)
                thread.start()
                self._thread = thread

    def stop(self) -> None:
        """A thread that frees a tensor while the interpreter exits would abort the process."""
        self._stopping = True
        self._added.set()
        if self._thread is not None:
            self._thread.join()

    def _run(self) -> None:
        transfers = self._transfers
        polls = 0
        while not self._stopping:
            if not transfers:
                self._added.wait()
                self._added.clear()
                continue
            time.sleep(_POLL)
            while transfers and not transfers[0].is_held():
                transfers.popleft()
            polls += 1
            # A long sweep is made seldom, so that it takes a fixed share of the time.
            if polls >= max(_POLLS_BETWEEN_SWEEPS, len(transfers) // 10):
                polls = 0
                for transfer in transfers.copy():
                    transfer.is_held()


_keeper = _Keeper()


def copied_bytes() -> int:
    """Of all the transfers under way."""
    return _keeper.copied_bytes()


def _after_fork() -> None:
    global _keeper
    _keeper = _Keeper()


os.register_at_fork(after_in_child=_after_fork)
atexit.register(lambda: _keeper.stop())  # noqa: PLW0108
