"""What the banks hold, and what this process holds in them."""

from __future__ import annotations

import dataclasses
from typing import Any

from mtier import _client, _cuda
from mtier._client import BankRef as BankRef  # noqa: PLC0414 (for annotations)
from mtier._library import native
from mtier.errors import MTierInvalidArgumentError


@dataclasses.dataclass(frozen=True)
class BankInfo:
    """One bank, as `mtierctl banks --json` shows it."""

    id: int
    name: str
    kind: str
    state: str
    capacity_bytes: int
    leased_bytes: int
    available_bytes: int
    peak_bytes: int
    #: Faulted ahead of need; part of `available_bytes`.
    reserve_bytes: int
    #: Moved into it and out of it since the daemon started, as clients have reported.
    written_bytes: int
    read_bytes: int
    #: The number of the bank that takes what this one has no room for.
    overflow: int | None
    #: What it runs on, in words.
    detail: str
    #: Each setting left on auto that fell back: to what, and why.
    fallbacks: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Stats:
    """All of this process's figures, taken at one moment."""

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


def _bank(fields: tuple[Any, ...]) -> BankInfo:
    return BankInfo(*fields[:-1], tuple(fields[-1]))  # type: ignore[call-arg]


def banks() -> list[BankInfo]:
    """Every bank of the daemon, by number."""
    return list(map(_bank, native.list_banks(_client.current())))


def describe_bank(bank_id: BankRef = None) -> BankInfo:
    """The bank that `offload` would try first."""
    bank = _client.bank_text(bank_id)
    return _bank(native.describe_bank(_client.current(), bank))


def mbank_count() -> int:
    """How many banks the daemon has."""
    return len(banks())


def is_available() -> bool:
    """Whether libmtier loads and a daemon answers. Never raises."""
    try:
        return _client.find_daemon(_client.current()) is not None
    except Exception:
        return False


def usage(bank_id: BankRef = None) -> Stats:
    """What this process holds in a bank, or with None in all. It raises if there is no daemon."""
    bank = _client.bank_text(bank_id)
    return Stats(*native.usage(_client.current(), bank))


def memory_allocated(bank_id: BankRef = None) -> int:
    """The bytes of this process's live remote tensors in a bank, or with None in all."""
    return usage(bank_id).active_memory


def memory_available(bank_id: BankRef = None) -> int:
    """The bytes that this process could still store in a bank, or with None in all.

    That is what no one has leased, and the unused part of this process's own leases.
    """
    chosen = banks() if bank_id is None else [describe_bank(bank_id)]
    own = usage(bank_id)
    free = sum(bank.available_bytes for bank in chosen) + own.leased_memory - own.active_memory
    return min(free, sum(bank.capacity_bytes for bank in chosen))


def parse_size(size: int | str) -> int:
    """Bytes, from a whole number or from text such as "512MiB"."""
    given = size if isinstance(size, str) else _client.whole_number(size)
    if given is None:
        raise MTierInvalidArgumentError(f'{size!r:.80} is not a size. Give bytes, or "512MiB"')
    return native.parse_size(_client.text(str(given), "a size"))


def reserve(
    nbytes: int | str, bank_id: BankRef = None, device: _cuda.DeviceRef | None = None
) -> None:
    """Leases and maps room ahead of need, so that the first offloads are as quick as later ones.

    The room is also made ready for `device`: by default the current GPU, if CUDA is in use. Like
    all of the cache, it goes back if it is empty when another process runs short.
    """
    where = _cuda.device_in_use() if device is None else _cuda.resolve(device)
    size, bank = parse_size(nbytes), _client.bank_text(bank_id)
    native.reserve(_client.current(), size, bank, _cuda.ordinal(where))
