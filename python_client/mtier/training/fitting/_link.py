"""Times real transfers to a bank."""

from __future__ import annotations

import time
from collections.abc import Callable

import torch

from mtier.bank_info import BankRef, memory_available
from mtier.tensors import offload
from mtier.training._transfers import REFUSALS
from mtier.training.fitting import _pages
from mtier.training.fitting._meter import Meter
from mtier.training.fitting._profile import Link

_SMALL = 32 << 10
_LARGE = 64 << 20
_TRIES = 2
# For a bank that takes nothing now.
_UNUSABLE = Link(1e-8, 1e-8, capacity=0)


def _timed(transfer: Callable[[], object], meter: Meter) -> float:
    start = meter.now()
    transfer()
    return meter.seconds(start, meter.now())


def _round_trip(size: int, device: torch.device, bank: BankRef, meter: Meter) -> list[float]:
    """The seconds out and back, and the CPU's time for both."""
    tensor = torch.ones(size, dtype=torch.uint8, device=device)
    remote = offload(tensor, bank)
    start = time.process_time()
    transfers = lambda: remote.copy_from(tensor), lambda: remote.prefetch(tensor, reuse=True)
    times = [min(_timed(transfer, meter) for _ in range(_TRIES)) for transfer in transfers]
    return [*times, (time.process_time() - start) / _TRIES]


def _fault_seconds(size: int, meter: Meter) -> float:
    tensor = _pages.untouched(size)
    first, again = (_timed(tensor.zero_, meter) for _ in range(2))
    return max(first - again, 0) / size


def measure(device: torch.device, bank: BankRef, meter: Meter, room: int) -> Link:
    """It takes at most half of `room`."""
    size = max(min(_LARGE, room // 2), 2 * _SMALL)
    try:
        small, large = (_round_trip(each, device, bank, meter) for each in (_SMALL, size))
        capacity = memory_available(bank)
    except REFUSALS:
        return _UNUSABLE
    out, back, cpu = (max(more - less, more / 8) / size for less, more in zip(small, large))
    link = Link(out, back, min(small[:2]), capacity=capacity)
    if device.type != "cpu":
        return link
    return link._replace(toll=cpu / torch.get_num_threads(), fault=_fault_seconds(size, meter))
