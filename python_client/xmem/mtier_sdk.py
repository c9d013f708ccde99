"""Banks as raw memory, by address."""

from __future__ import annotations

import dataclasses
import os

import mtier
from mtier import _client
from mtier._client import BankRef
from mtier._library import ADDRESSABLE, HOST, native

_UNHEALTHY = 1

_blocks: dict[int, native.Block] = {}
os.register_at_fork(after_in_child=_blocks.clear)

__all__ = [
    "BankStatus",
    "Status",
    "free",
    "get_bank_status",
    "get_status",
    "init",
    "malloc",
    "reset_all",
]


@dataclasses.dataclass(frozen=True)
class Status:
    """The daemon's health."""

    #: 0 when it is healthy.
    status: int
    num_banks: int
    #: What is wrong, if anything.
    message: str = ""


@dataclasses.dataclass(frozen=True)
class BankStatus:
    """One bank's size, and how much of it this process could still take, in bytes."""

    total_memory: int
    available_memory: int


def init(path: str | os.PathLike[str] | None = None) -> None:
    """Connects to the daemon at `path`, as `mtier.connect` does."""
    mtier.connect(path)


def get_status() -> Status:
    """Asks the daemon how it is. If it does not answer, the status says so."""
    try:
        _client.current().ask_boot_id()  # which waits for no restart
        return Status(0, mtier.mbank_count())
    except (mtier.MTierServiceUnavailableError, mtier.MTierTimeoutError) as error:
        return Status(_UNHEALTHY, 0, str(error))


def get_bank_status(id: BankRef) -> BankStatus:  # noqa: A002
    """The figures of the bank with this number or name."""
    bank = mtier.describe_bank(id)
    return BankStatus(bank.capacity_bytes, mtier.memory_available(bank.id))


def malloc(bank_id: BankRef, nbytes: int | str) -> int:
    """The address of `nbytes` in a bank: the CPU's for a host bank, the GPU's for a gpu bank."""
    size = mtier.parse_size(nbytes)
    block = _client.current().allocate(_client.bank_text(bank_id), size, HOST, ADDRESSABLE)
    address = block.view(block.device)
    _blocks[address] = block
    return address


def free(address: int) -> None:
    """Frees what `malloc` returned, after the work on the current CUDA stream."""
    if not isinstance(address, int) or _blocks.pop(address, None) is None:
        raise mtier.MTierInvalidArgumentError(
            f"{address!r:.80} is not a live address from malloc. Was it freed already?"
        )


def reset_all() -> None:
    """Frees this process's mallocs and remote tensors, and gives their room back to the daemon.

    Memory that `as_tensor` has viewed stays until it is dropped. Other processes are not touched.
    """
    _blocks.clear()
    client = _client.current()
    client.free_unviewed()
    native.trim(client, None)
