"""Gathers copies between stored tensors and the caller's, and starts them as few transfers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import torch

from mtier import _abi, _cuda, _layout, _transfer
from mtier._block import Block
from mtier._client import Client
from mtier._transfer import Transfer


class Stored(NamedTuple):
    """Where the elements of a remote tensor lie."""

    block: Block
    offset: int
    shape: torch.Size
    strides: _layout.Strides
    dtype: torch.dtype

    def matches(self, tensor: torch.Tensor) -> bool:
        """Whether a transfer can use `tensor` as it is."""
        if self.block.streams is not None:
            info = self.block.describe()
            if 0 <= tensor.data_ptr() - info.address < info.bytes:
                return False  # a view of this very block
        return _layout.is_laid_out(tensor, self.dense_strides(), self.dtype)

    def dense_strides(self) -> _layout.Strides:
        return _layout.dense(self.shape, self.strides)

    def spans(self, tensor: torch.Tensor) -> bytes:
        return _layout.spans(self.block.id, self.offset, self.strides, tensor)


class Pending:
    """What is left of one tensor's copy once its batch has started."""

    __slots__ = ("conversion", "converts", "transfer")

    def __init__(self) -> None:
        #: Whether it goes on after its block's transfer has ended.
        self.converts = False
        self.transfer: Transfer | None = None
        #: A CPU tensor to fill, and the one to fill it from when the transfer has ended.
        self.conversion: tuple[torch.Tensor, torch.Tensor] | None = None

    def is_over(self) -> bool:
        return self.conversion is None and (self.transfer is None or self.transfer.ended())

    def wait(self, deadline: float = math.inf) -> bool:
        """False if it is unfinished at `deadline`. Raises if it failed."""
        if self.transfer is not None and not self.transfer.wait(deadline):
            return False
        if (conversion := self.conversion) is not None:
            _layout.copy(*conversion)
            self.conversion = None
        return True


class _Copy(NamedTuple):
    stored: Stored
    #: The caller's tensor, and the one that the transfer uses, which may be a stand-in.
    own: torch.Tensor
    used: torch.Tensor
    pending: Pending


class _Batch:
    """Adding a copy checks it, and moves nothing in or out of a bank until `start`."""

    _FUNCTION: ClassVar[str]

    def __init__(self, stream: _cuda.Stream | None, *, blocking: bool) -> None:
        if stream is not None:
            _cuda.check_stream(stream)
        self._stream = stream
        self._blocking = blocking
        self._groups: dict[tuple[Client, torch.device], list[_Copy]] = {}

    def _add(self, stored: Stored, own: torch.Tensor, used: torch.Tensor) -> Pending:
        copy = _Copy(stored, own, used, Pending())
        self._groups.setdefault((stored.block.client, own.device), []).append(copy)
        return copy.pending

    def _streams(self, device: torch.device, copies: Sequence[_Copy]) -> list[_cuda.Stream]:
        """What these copies follow."""
        if device.type != "cpu":
            return [_cuda.stream_for(device, self._stream)]
        if self._stream is not None:
            return [self._stream]
        # A GPU can reach host memory only if it is pinned, and a block only through a view.
        viewers = [c.stored.block.streams for c in copies if c.stored.block.streams is not None]
        if _cuda.in_use() and (viewers or any(copy.own.is_pinned() for copy in copies)):
            return _cuda.current_streams({s.device for streams in viewers for s in streams.copy()})
        return []

    def start(self) -> None:
        """If the batch is blocking, this also waits for it."""
        groups, self._groups = self._groups, {}
        for (client, device), copies in groups.items():
            self._start_group(client, device, copies)
        if self._blocking:
            for copies in groups.values():
                for copy in copies:
                    copy.pending.wait()

    def _start_group(self, client: Client, device: torch.device, copies: list[_Copy]) -> Transfer:
        if device.type != "cpu":
            # libmtier would wait for these itself, but out of reach of Ctrl-C.
            for last in {copy.stored.block.last for copy in copies}:
                if last is not None and last.device == _abi.HOST:
                    last.settle()
        transfer = _transfer.start(
            client,
            self._FUNCTION,
            b"".join([copy.stored.spans(copy.used) for copy in copies]),
            device=_cuda.ordinal(device),
            streams=self._streams(device, copies),
            tensors=[(copy.own, copy.used) for copy in copies],
            inline=self._blocking,
        )
        for copy in copies:
            copy.stored.block.last = copy.pending.transfer = transfer
        return transfer


class Writes(_Batch):
    _FUNCTION = "mtier_write"

    def add(self, stored: Stored, source: torch.Tensor) -> Pending:
        if stored.matches(source):
            return self._add(stored, source, source)
        device = source.device
        streams = self._streams(device, [_Copy(stored, source, source, Pending())])
        if source.is_cpu and streams:  # which may still be writing what the CPU is about to read
            _transfer.fence(stored.block.client, streams, ()).wait()
        with _cuda.working_on(device, self._stream):
            strides = stored.dense_strides()
            used = torch.empty_strided(stored.shape, strides, dtype=stored.dtype, device=device)
            _layout.copy(used, source)
        return self._add(stored, source, used)


class Reads(_Batch):
    _FUNCTION = "mtier_read"

    def add(self, stored: Stored, target: torch.Tensor) -> Pending:
        if stored.matches(target):
            return self._add(stored, target, target)
        strides = stored.dense_strides()
        used = _cuda.empty(stored.shape, strides, stored.dtype, target.device, self._stream)
        pending = self._add(stored, target, used)
        pending.converts = True
        return pending

    def _start_group(self, client: Client, device: torch.device, copies: list[_Copy]) -> Transfer:
        for copy in copies:
            _layout.mark_written((copy.own,))
        transfer = super()._start_group(client, device, copies)
        converted = [copy for copy in copies if copy.pending.converts]
        if device.type == "cpu":
            for copy in converted:
                copy.pending.conversion = (copy.own, copy.used)
        elif converted:
            side = _cuda.side_stream(device)
            transfer.precede(side)
            try:
                with _cuda.working_on(device, side):
                    for copy in converted:
                        _layout.copy(copy.own, copy.used)
            finally:
                done = _transfer.fence(client, [side], [(c.own, c.used) for c in converted])
            for copy in converted:
                copy.pending.transfer = done
        return transfer
