"""This process's use of the banks: figures, the cache, and limits.

Each function is for one bank, named by `bank_id`, or by default for all together. Sizes are bytes,
or text such as "4GiB". With no daemon every figure is 0 but physical memory. Shares are not
counted, and a forked child starts afresh.
"""

from __future__ import annotations

import contextlib
import dataclasses

from mtier import _client, _cuda, bank_info
from mtier._client import BankRef
from mtier._library import MAX_BYTES, native
from mtier.bank_info import Stats
from mtier.errors import (
    MTierInvalidArgumentError,
    MTierNotInitializedError,
    MTierServiceUnavailableError,
    MTierUnsupportedError,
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
NO_LIMIT = MAX_BYTES

_MEMORY_LIMIT, _CACHE_LIMIT, _WIRED_LIMIT = 1, 2, 3  # as mtier_limit numbers them
_NO_DAEMON = (MTierServiceUnavailableError, MTierNotInitializedError)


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
        return bank_info.usage(bank_id)
    except _NO_DAEMON:
        return Stats()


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
        native.reset_peak(_client.current(), _client.bank_text(bank_id))


def clear_cache(bank_id: BankRef = None) -> None:
    """Gives the cache back to the daemon."""
    with contextlib.suppress(*_NO_DAEMON):
        native.trim(_client.current(), _client.bank_text(bank_id))


def _set_limit(which: int, limit: int | str, bank_id: BankRef) -> int:
    size, bank = bank_info.parse_size(limit), _client.bank_text(bank_id)
    return native.set_limit(_client.current(), which, size, bank)


def set_memory_limit(limit: int | str, bank_id: BankRef = None) -> int:
    """Past this many active bytes, offloading raises `MTierOutOfMemoryError`.

    Returns the limit before. What is already stored stays.
    """
    return _set_limit(_MEMORY_LIMIT, limit, bank_id)


def set_cache_limit(limit: int | str, bank_id: BankRef = None) -> int:
    """Keeps at most this much cached; 0 turns the cache off. Returns the limit before."""
    return _set_limit(_CACHE_LIMIT, limit, bank_id)


def set_wired_limit(limit: int | str, bank_id: BankRef = None) -> int:
    """Page-locks at most this much. Returns the limit before.

    Past it, GPU copies go through the driver's own staging, which is slower and blocks, and a
    pinned pool cannot grow. A limit above the recommended working set is refused.
    """
    return _set_limit(_WIRED_LIMIT, limit, bank_id)


def physical_memory() -> int:
    """The machine's memory, in bytes."""
    return native.physical_memory()


def device_info(device: _cuda.DeviceRef | None = None) -> DeviceInfo | None:
    """A GPU, by default the current one; None if there is no GPU."""
    if device is None and not _cuda.in_use():
        ordinal = 0  # without making PyTorch start CUDA
    elif (ordinal := _cuda.ordinal(_cuda.resolve("cuda" if device is None else device))) < 0:
        raise MTierInvalidArgumentError("the CPU has no device_info. See physical_memory()")
    try:
        return DeviceInfo(*native.describe_device(ordinal))
    except MTierUnsupportedError:
        return None
