"""Reads the memory and the time that a device has used."""

from __future__ import annotations

import functools
import math
import mmap
import resource
import time
from pathlib import Path
from typing import Any, Protocol

import torch

from mtier import _torch
from mtier.errors import MTierUnsupportedError
from mtier.training import _memory
from mtier.training.fitting import _host_memory, _pages

# What is left of a full device for the gaps between tensors, and for libraries.
_GAPS = 1 / 16
_LEAST_GAPS = 64 << 20
# On a CPU: for mtier's own code and objects, and for holes in the heap, which vary between steps.
_CPU_MARGIN = 8 << 20
_HOLES = 1.04

_Statistics = dict[str, Any]


class Meter(Protocol):
    #: The device's memory, and the highest budget that it could meet.
    total: int
    most: int
    #: As much of that as it can take, and leave the same to the job's other tasks.
    fair: int

    def in_use(self) -> int:
        """The bytes that count against the budget."""

    def without_margin(self, counted: int) -> int:
        """What was really in use, when so much counted."""

    def room(self, budget: int) -> int:
        """The bytes that may still be allocated."""

    def reclaim(self) -> bool:
        """Makes memory that has been freed count as free. Returns False if it always does."""

    def use_laps(self, *, on: bool) -> None:
        """Laps are right only while this is on."""

    def lap(self) -> tuple[int, int]:
        """The bytes in use, and their peak since the last lap."""

    def now(self) -> Any:
        """A point in the device's work."""

    def seconds(self, start: Any, end: Any) -> float:
        """Between two points."""


def _less_gaps(capacity: int) -> int:
    return int(capacity - max(capacity * _GAPS, min(_LEAST_GAPS, capacity / 4)))


#: By GPU, the statistics whose peaks have been reset here, and not by the program.
_earlier: dict[int, _Statistics] = {}


def _with_peaks(statistics: _Statistics, earlier: _Statistics) -> _Statistics:
    for name, value in earlier.items():
        if name == "peak":
            statistics[name] = max(statistics[name], value)
        elif type(value) is dict and name in statistics:
            _with_peaks(statistics[name], value)
    return statistics


@functools.cache
def _hide_resets() -> None:
    """The program's own `max_memory_allocated` must not notice the laps."""

    def reading(read: _torch.Function) -> _torch.Function:
        return lambda index: _with_peaks(read(index), _earlier.get(index, {}))

    def resetting(reset: _torch.Function) -> _torch.Function:
        return lambda index: (_earlier.pop(index, None), reset(index))[1]

    _torch.wrap_builtins(reading, *_torch.READ_STATISTICS)
    _torch.wrap_builtins(resetting, *_torch.RESET_PEAKS)


class GpuMeter:
    """Counts the blocks of PyTorch's allocator."""

    def __init__(self, device: torch.device) -> None:
        self._index = device.index
        torch.cuda.init()  # type: ignore[no-untyped-call]
        if math.isinf(free := _memory.free_bytes(device)):
            raise MTierUnsupportedError(
                "fit needs the statistics of PyTorch's own CUDA allocator, which has been replaced"
            )
        _hide_resets()
        self._capacity = int(free) + self.in_use()
        self.total = torch.cuda.mem_get_info(self._index)[1]
        self.most = self.fair = _less_gaps(self._capacity)

    def in_use(self) -> int:
        return int(_torch.memory_statistics(self._index)["active_bytes"]["all"]["current"])

    def without_margin(self, counted: int) -> int:
        return counted

    def room(self, budget: int) -> int:
        statistics = _torch.memory_statistics(self._index)
        gaps = statistics["inactive_split_bytes"]["all"]["current"]
        return int(
            min(budget, self._capacity - gaps) - statistics["active_bytes"]["all"]["current"]
        )

    def reclaim(self) -> bool:
        return False

    def use_laps(self, *, on: bool) -> None:
        pass

    def lap(self) -> tuple[int, int]:
        statistics = _torch.memory_statistics(self._index)
        active = statistics["active_bytes"]["all"]
        figures = active["current"], active["peak"]
        _earlier[self._index] = _with_peaks(statistics, _earlier.get(self._index, {}))
        _torch.reset_peaks(self._index)
        return figures

    def now(self) -> Any:
        event: Any = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
        event.record(torch.cuda.current_stream(self._index))
        return event

    def seconds(self, start: Any, end: Any) -> float:
        start.synchronize()
        end.synchronize()
        return max(float(start.elapsed_time(end)), 0) / 1000


def _resident() -> int:
    return int(Path("/proc/self/statm").read_bytes().split()[1]) * mmap.PAGESIZE


class CpuMeter:
    """Counts the growth of resident memory since it was made."""

    def __init__(self) -> None:
        _memory.trim_heap()
        self._start, self._peak = _resident(), 0
        self.total, free = _host_memory.total_and_free()
        self.most = self.fair = _less_gaps(free)
        if (tasks := _host_memory.tasks_on_node()) > 1:
            # Not a part of what is free, since the others may have begun. A daemon needs room too.
            left = _less_gaps(self.total) // tasks - _host_memory.anonymous()
            self.fair = _less_gaps(min(free, max(left, 0)))
        self._last = self._start, resource.getrusage(resource.RUSAGE_SELF)

    def in_use(self) -> int:
        """The lap's peak is bounded from reading to reading, so that freed pages come off it."""
        (resident, before), usage = self._last, resource.getrusage(resource.RUSAGE_SELF)
        now, peak = _resident(), usage.ru_maxrss << 10
        # The kernel's peak cannot be reset unnoticed. Below it, the page faults give a bound.
        if usage.ru_maxrss == before.ru_maxrss:
            faulted = (usage.ru_minflt - before.ru_minflt) * mmap.PAGESIZE
            peak = max(min(peak, resident + faulted), now)
        self._last, self._peak = (now, usage), max(self._peak, peak)
        return self._counted(now)

    def without_margin(self, counted: int) -> int:
        return int((counted - _CPU_MARGIN) / _HOLES)

    def room(self, budget: int) -> int:
        return budget - self.in_use()

    def reclaim(self) -> bool:
        _memory.trim_heap()
        _pages.prefer_huge_heap()
        return True

    def use_laps(self, *, on: bool) -> None:
        """A lap takes each fault to be of one small page."""
        _pages.suspend_huge_pages(suspended=on)

    def lap(self) -> tuple[int, int]:
        figures = self.in_use(), self._counted(self._peak)
        self._peak = 0
        return figures

    def now(self) -> Any:
        return time.perf_counter()

    def seconds(self, start: Any, end: Any) -> float:
        return float(end - start)

    def _counted(self, resident: int) -> int:
        return int((resident - self._start) * _HOLES) + _CPU_MARGIN
