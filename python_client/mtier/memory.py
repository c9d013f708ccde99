"""This process's use of the banks: figures, the cache, and limits.

Each function is for one bank, named by `bank_id`, or by default for all together. Sizes are bytes,
or text such as "4GiB". With no daemon every figure is 0 but physical memory. Shares are not
counted, and a forked child starts afresh.
"""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
from ctypes import byref, c_uint64

from mtier import _abi, _client, _cuda, bank_info
from mtier._client import BankRef
from mtier.errors import (
    MTierInvalidArgumentError,
    MTierNotInitializedError,
    MTierServiceUnavailableError,
)

__all__ = [
    "NO_LIMIT",
    "DeviceInfo",
    "Stats",
    "active_memory",
    "cache_memory",
    "clear_cache",
    "device_info",
    "peak_memory",
    "physical_memory",
    "reset_peak_memory",
    "set_cache_limit",
    "set_memory_limit",
    "set_wired_limit",
    "stats",
]

#: What the memory and cache limits are until they are set: 1 PiB.
NO_LIMIT = _abi.MAX_BYTES

_NO_DAEMON = (MTierServiceUnavailableError, MTierNotInitializedError)


@dataclasses.dataclass(frozen=True)
class Stats:
    """All the figures, taken at one moment."""

    active_memory: int = 0
    peak_memory: int = 0
    cache_memory: int = 0
    #: Of the segments that hold the active bytes, and of the cache.
    leased_memory: int = 0
    #: Of the segments that are page-locked for a GPU.
    wired_memory: int = 0
    memory_limit: int = 0
    cache_limit: int = 0
    wired_limit: int = 0
    #: The leases taken so far.
    system_allocations: int = 0


@dataclasses.dataclass(frozen=True)
class DeviceInfo:
    """One GPU."""

    name: str
    uuid: str
    #: The GPU's own, in bytes.
    memory: int
    #: The most host memory that a process should page-lock for it.
    recommended_working_set: int


def stats(bank_id: BankRef = None) -> Stats:
    """Every figure and limit."""
    try:
        usage = bank_info.usage(bank_id)
    except _NO_DAEMON:
        return Stats()
    return Stats(
        active_memory=usage.active_bytes,
        peak_memory=usage.peak_bytes,
        cache_memory=usage.cached_bytes,
        leased_memory=usage.leased_bytes,
        wired_memory=usage.wired_bytes,
        memory_limit=usage.memory_limit,
        cache_limit=usage.cache_limit,
        wired_limit=usage.wired_limit,
        system_allocations=usage.leases_taken,
    )


def active_memory(bank_id: BankRef = None) -> int:
    """The bytes of live remote tensors, of pinned pools, and of what `mtier.cuda` has allocated."""
    return stats(bank_id).active_memory


def peak_memory(bank_id: BankRef = None) -> int:
    """The most that were active, since the start or `reset_peak_memory`."""
    return stats(bank_id).peak_memory


def cache_memory(bank_id: BankRef = None) -> int:
    """The bytes of leased segments that hold nothing, kept for the next offload."""
    return stats(bank_id).cache_memory


def reset_peak_memory(bank_id: BankRef = None) -> None:
    """Lowers the peak to the active figure."""
    with contextlib.suppress(*_NO_DAEMON):
        _client.current().call("mtier_reset_peak", _client.bank_text(bank_id))


def clear_cache(bank_id: BankRef = None) -> None:
    """Gives the cache back to the daemon."""
    with contextlib.suppress(*_NO_DAEMON):
        _client.current().call("mtier_trim", _client.bank_text(bank_id))


def _set_limit(which: int, limit: int | str, bank_id: BankRef) -> int:
    size, bank = c_uint64(bank_info.parse_size(limit)), _client.bank_text(bank_id)
    before = c_uint64()
    _client.current().call("mtier_set_limit", bank, which, size, byref(before))
    return before.value


def set_memory_limit(limit: int | str, bank_id: BankRef = None) -> int:
    """Past this many active bytes, offloading raises `MTierOutOfMemoryError`.

    Returns the limit before. What is already stored stays.
    """
    return _set_limit(_abi.MEMORY_LIMIT, limit, bank_id)


def set_cache_limit(limit: int | str, bank_id: BankRef = None) -> int:
    """Keeps at most this much cached; 0 turns the cache off. Returns the limit before."""
    return _set_limit(_abi.CACHE_LIMIT, limit, bank_id)


def set_wired_limit(limit: int | str, bank_id: BankRef = None) -> int:
    """Page-locks at most this much. Returns the limit before.

    Past it, GPU copies go through the driver's own staging, which is slower and blocks, and a
    pinned pool cannot grow. A limit above the recommended working set is refused.
    """
    return _set_limit(_abi.WIRED_LIMIT, limit, bank_id)


def physical_memory() -> int:
    """The machine's memory, in bytes."""
    return int(_abi.library().mtier_physical_memory())


def device_info(device: _cuda.DeviceRef | None = None) -> DeviceInfo | None:
    """A GPU, by default the current one; None if there is no GPU."""
    if device is None and not _cuda.in_use():
        ordinal = 0  # without making PyTorch start CUDA
    elif (ordinal := _cuda.ordinal(_cuda.resolve("cuda" if device is None else device))) < 0:
        raise MTierInvalidArgumentError("the CPU has no device_info. See physical_memory()")
    lib = _abi.library()
    info = _abi.DeviceInfo(ctypes.sizeof(_abi.DeviceInfo))
    status = lib.mtier_describe_device(ordinal, byref(info))
    if status == _abi.UNSUPPORTED:
        return None
    _abi.check(status)
    name, uuid = info.name.decode(errors="replace"), info.uuid.decode()
    return DeviceInfo(name, uuid, info.memory_bytes, lib.mtier_recommended_working_set())
