"""The native module, whose source is in python_client/native. Use it as `_library.native`.

Text goes in as bytes, and a device is a CUDA ordinal or HOST. Arguments are given by position.
Every call that may wait for the daemon or for a transfer can be interrupted by Ctrl-C.
"""

from collections.abc import Callable
from typing import Any, TypeAlias, final

import torch

#: A cudaStream_t, and its GPU.
Stream: TypeAlias = tuple[int, int]

def use_gpus(
    count: int, has_context: Callable[[int], bool], current_stream: Callable[[int], int], /
) -> None:
    """Once PyTorch has started CUDA. Both functions are built in, so they run no Python code."""

def current_streams() -> list[Stream]:
    """One for each GPU that this process uses."""

def connect(socket: bytes | None, /) -> Client: ...

@final
class Client:
    """A connection to one daemon. Its blocks keep it alive."""

    #: Of the run of the daemon that it first met.
    boot_id: str
    #: Whether it has published a share that would end with it.
    holds_shares: bool
    #: The last such client that `mtier.connect` replaced, which this keeps alive.
    earlier: Client | None
    handle: int

    def allocate(self, bank: bytes | None, size: int, device: int, flags: int, /) -> Block: ...
    def free_unviewed(self) -> None:
        """Frees each of its blocks that is no share and has no view."""

    def ask_boot_id(self) -> str:
        """Does not wait for a daemon that is restarting."""

    def report_usage(self) -> None: ...

@final
class Block:
    """It is freed when the last remote tensor, part or view of it goes."""

    client: Client
    id: int
    bank_id: int
    size: int
    #: False in a disk or dpu bank, where `address` is 0, and a copy may wait long or fail.
    mapped: bool
    address: int
    #: Whose address that is.
    device: int
    #: Whether the program has its address, so that kernels may use it.
    viewed: bool
    #: That of the latest write of all of it, if that went on after its call.
    source: Any
    #: See `_autograd`. None unless it holds a computed tensor.
    history: torch.Tensor | None

    def view(self, device: int, /) -> int:
        """An address at which `device` may use it, on the streams that are current."""

    def record_stream(self, stream: Stream, /) -> None:
        """Its memory is used again only after the work on this stream."""

    def check_whole(self) -> None:
        """Raises if its latest write failed."""

    def free(self) -> None:
        """Now, whoever still refers to it. A second call does nothing."""
