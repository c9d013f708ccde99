"""What the banks hold, and what this process holds in them."""

from __future__ import annotations

import ctypes
import dataclasses
from ctypes import byref, c_uint64
from typing import Any

from mtier import _abi, _client, _cuda
from mtier._block import allocate_options
from mtier._client import BankRef as BankRef  # noqa: PLC0414 (for annotations)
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


def _read_bank(record: _abi.BankInfo) -> BankInfo:
    return BankInfo(
        id=record.id,
        name=record.name.decode(errors="replace"),
        kind=record.kind.decode(errors="replace"),
        state=record.state.decode(errors="replace"),
        capacity_bytes=record.capacity_bytes,
        leased_bytes=record.leased_bytes,
        available_bytes=record.available_bytes,
        peak_bytes=record.peak_bytes,
        reserve_bytes=record.reserve_bytes,
        written_bytes=record.written_bytes,
        read_bytes=record.read_bytes,
        overflow=None if record.overflow_bank_id < 0 else record.overflow_bank_id,
        detail=record.detail.decode(errors="replace"),
        fallbacks=tuple(
            record.fallbacks[i].decode(errors="replace") for i in range(record.fallback_count)
        ),
    )


def _visit_banks(function: str, *arguments: Any) -> list[BankInfo]:
    found: list[BankInfo] = []
    visit = _abi.BankVisitor(lambda record, _: found.append(_read_bank(record.contents)))
    _client.current().call(function, *arguments, visit, None)
    return found


def banks() -> list[BankInfo]:
    """Every bank of the daemon, by number."""
    return _visit_banks("mtier_list_banks")


def describe_bank(bank_id: BankRef = None) -> BankInfo:
    """The bank that `offload` would try first."""
    return _visit_banks("mtier_describe_bank", _client.bank_text(bank_id))[0]


def mbank_count() -> int:
    """How many banks the daemon has."""
    return len(banks())


def is_available() -> bool:
    """Whether libmtier loads and a daemon answers. Never raises."""
    try:
        return _client.current().find_daemon() is not None
    except Exception:
        return False


def usage(bank_id: BankRef = None) -> _abi.Usage:
    """What this process holds in a bank, or with None in all."""
    figures = _abi.Usage(ctypes.sizeof(_abi.Usage))
    bank = _client.bank_text(bank_id)
    client = _client.current()
    if bank is None:  # which needs no daemon, and so no other thread
        _abi.check(client.lib.mtier_get_usage(client.handle, None, byref(figures)))
    else:
        client.call("mtier_get_usage", bank, byref(figures))
    return figures


def memory_allocated(bank_id: BankRef = None) -> int:
    """The bytes of this process's live remote tensors in a bank, or with None in all."""
    return int(usage(bank_id).active_bytes)


def memory_available(bank_id: BankRef = None) -> int:
    """The bytes that this process could still store in a bank, or with None in all.

    That is what no one has leased, and the unused part of this process's own leases.
    """
    chosen = banks() if bank_id is None else [describe_bank(bank_id)]
    own = usage(bank_id)
    free = sum(bank.available_bytes for bank in chosen) + own.leased_bytes - own.active_bytes
    return min(int(free), sum(bank.capacity_bytes for bank in chosen))


def parse_size(size: int | str) -> int:
    """Bytes, from a whole number or from text such as "512MiB"."""
    given = size if isinstance(size, str) else _client.whole_number(size)
    if given is None:
        raise MTierInvalidArgumentError(f'{size!r:.80} is not a size. Give bytes, or "512MiB"')
    text = _abi.text(str(given), "a size")
    parsed = c_uint64()
    _abi.check(_abi.library().mtier_parse_size(text, byref(parsed)))
    return parsed.value


def reserve(
    nbytes: int | str, bank_id: BankRef = None, device: _cuda.DeviceRef | None = None
) -> None:
    """Leases and maps room ahead of need, so that the first offloads are as quick as later ones.

    The room is also made ready for `device`: by default the current GPU, if CUDA is in use. Like
    all of the cache, it goes back if it is empty when another process runs short.
    """
    where = _cuda.device_in_use() if device is None else _cuda.resolve(device)
    options = allocate_options(_cuda.ordinal(where))
    size = c_uint64(parse_size(nbytes))
    _client.current().call("mtier_reserve", _client.bank_text(bank_id), size, options)
