"""What is left of a copy once its call has returned, and waiting for it."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable

import torch

from mtier import _cuda, _layout
from mtier._library import native
from mtier._source import Source
from mtier.errors import MTierError

#: A tensor to fill, and the temporary that a read has put its values in.
Conversion = tuple[torch.Tensor, torch.Tensor]


class Pending:
    #: None if the copy ended in the call.
    transfer: native.Transfer | None = None
    #: Whether it goes on after its block's transfer has ended.
    converts = False
    #: Whether it may fail though later copies of its block succeed.
    fallible = False
    #: Whether a wait has raised.
    failed = False
    #: To be done once the transfer has ended.
    conversion: tuple[native.Client, Conversion] | None = None
    #: What its data comes from, unless that is known to have been stored.
    source: Source | None = None
    #: For a read: does it from that source's values, if their write has failed.
    fill: Callable[[torch.Tensor], None] | None = None

    def __init__(self, *, reads: bool) -> None:
        self.reads = reads

    def follow(self, transfer: native.Transfer) -> None:
        self.transfer, self.fallible = transfer, transfer.stream() is None

    def needs_own_wait(self) -> bool:
        """Whether waiting for the next copy of its block is not enough."""
        return self.converts or self.fallible or self.source is not None

    def is_over(self) -> bool:
        """Whether `wait` has nothing left to do or to tell."""
        if self.failed:
            return True
        transfer, source = self.transfer, self.source
        ended = transfer is None or (transfer.succeeded() if self.fallible else transfer.ended())
        return ended and self.conversion is None and (source is None or source.is_stored())

    def let_go(self, *, freeing: bool) -> None:
        """Finishes it, and leaves any error for `wait` to raise."""
        failed = self.failed
        with contextlib.suppress(MTierError):
            self.wait()
        self.failed = failed

    def wait(self, deadline: float = math.inf) -> bool:
        """False if it is unfinished at `deadline`. Raises if it failed."""
        transfer = self.transfer
        if transfer is not None and not transfer.settle(deadline):
            return False
        try:
            if not self.fill_from_source() and transfer is not None:
                transfer.wait()
        except MTierError:
            self.failed, self.conversion, self.fill = True, None, None
            raise
        if (conversion := self.conversion) is None:
            return True
        client, (target, values) = conversion
        if target.is_cpu:
            _layout.copy(target, values)
        else:
            self.transfer = convert_on_gpu(client, [(target, values)])
        self.conversion = None
        return self.wait(deadline)

    def fill_from_source(self) -> bool:
        """Waits for its source's write. If that failed, it does this read, and returns True."""
        source, fill = self.source, self.fill
        if source is None or (values := source.finish()) is None or fill is None:
            self.fill = None
            return False
        fill(values)
        self.transfer = self.conversion = self.source = self.fill = None
        return True


#: Stands for each copy of which nothing is left.
DONE = Pending(reads=False)


def convert_on_gpu(client: native.Client, conversions: list[Conversion]) -> native.Transfer:
    device = conversions[0][0].device
    side = _cuda.side_stream(device)
    streams = [_cuda.raw_stream(device, side)]
    try:
        with _cuda.working_on(device, side):
            for target, values in conversions:
                _layout.copy(target, values)
    finally:
        done = native.fence(client, streams, conversions)
    return done
