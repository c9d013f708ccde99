"""The native module, whose source is in python_client/native. Use it as `_library.native`.

Text goes in as bytes, and a device is a CUDA ordinal or HOST. Arguments are given by position.
Every call that may wait for the daemon or for a transfer can be interrupted by Ctrl-C.
"""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, final

import torch

_S = TypeVar("_S")

#: A cudaStream_t, and its GPU.
Stream: TypeAlias = tuple[int, int]
#: The strides, type and bytes of a tensor in a block.
Form: TypeAlias = tuple[tuple[int, ...], object, int]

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

    def allocate(self, bank: bytes | None, size: int, device: int, flags: int, /) -> Block: ...
    def free_unviewed(self) -> None:
        """Frees each of its blocks that is no share and has no view."""

    def ask_boot_id(self) -> str:
        """Does not wait for a daemon that is restarting."""

    def ask_pid(self) -> int: ...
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
    #: The latest transfer that went on after its call.
    last: Transfer | None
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

def describe(
    given: object, plain_types: set[type], make_plain: Callable[[object], torch.Tensor], /
) -> Copy:
    """Unless it is of such a type and has bytes to move, `make_plain` converts or refuses it."""

def new_stored(
    kind: type[_S],
    block: Block,
    shape: torch.Size,
    strides: tuple[int, ...],
    dtype: torch.dtype,
    stored_dtype: object,
    device: int,
    offset: int | None,
    /,
) -> _S:
    """`kind` derives from `_copy.Stored`. With an `offset`, it is a part of the block."""

@final
class Copy:
    """One copy between a tensor of the program's and a stored one."""

    #: What the program passed, and the plain tensor that stands for it.
    given: Any
    tensor: torch.Tensor
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    size: int
    device: int
    #: Whether it is contiguous, with no conjugate or negative bit.
    is_plain: bool
    #: Its other end, a `_copy.Stored`.
    stored: Any
    block: Block
    #: What the transfer reads or writes: `tensor`, or a temporary. None until that is decided.
    used: Any
    casts: bool
    is_blocking: bool
    #: Copies that differ in this get different transfers.
    after: Transfer | None
    #: A `Pending`, if anything is left to do once it has started.
    pending: Any
    #: How a non-blocking write is sure of its values: it watches the tensor, or has copied it.
    is_watched: bool
    copied_bytes: int

    def pair(self, stored: object, block: Block, /) -> bool:
        """True, and it uses `tensor`, if both ends plainly have the same bytes."""

    def allocate(
        self, client: Client, bank: bytes | None, form: Form | None, kind: type, /
    ) -> bool:
        """Pairs it with a new `kind` in a new block, which by default has the tensor's form."""

    def use(
        self, used: Any, length: int, repeats: list[tuple[int, int]], cast: tuple[int, int], /
    ) -> None:
        """A run of `length` bytes repeats in the block by these counts and strides."""

def start(
    copies: list[Copy], writes: bool, streams_for: Callable[..., list[Stream]], stream: object, /
) -> list[tuple[Transfer, list[Copy]]]:
    """Starts those that use a tensor, in batches that one transfer can carry.

    If there is a `stream`, or a GPU in use, each follows `streams_for(batch, stream)`. Returns
    the batches that are still under way. Their transfers hold the tensors' memory.
    """

def fence(client: Client, streams: list[Stream], held: object, /) -> Transfer:
    """A transfer of nothing, which ends with the work now on `streams`."""

def fence_device(stream: Stream, /) -> Transfer:
    """The same, for every stream of that one's GPU."""

def note_capture(begins: bool, /) -> None: ...
def transfers_under_way() -> int: ...
def stop_releasing() -> None:
    """Before Python exits. From then on, a transfer lets go only when it is waited for."""

def call_on_main_thread(function: Callable[[], object], /) -> None:
    """Between two of its instructions, like a signal handler, unless many calls are due."""

def finalize(value: object, function: Callable[[], object], /) -> None:
    """See `_weak.finalize`."""

@final
class Transfer:
    """It lets go of what it holds once it has ended, whether or not anyone waits."""

    def settle(self, deadline: float, /) -> bool:
        """Waits until then, by `time.monotonic`. Whether it has ended, well or badly."""

    def ended(self) -> bool: ...
    def succeeded(self) -> bool: ...
    def wait(self) -> None:
        """With no limit. Raises if it has failed."""

    def then(self, callback: Callable[[bool], object], /) -> None:
        """Whoever sees it end tells `callback` whether it succeeded, at least once."""

    def hold(self, value: object, /) -> None: ...
    def let_go(self) -> None:
        """Of what it holds, at once."""

    def stream(self) -> Stream | None:
        """The one that carries it out, unless the host does."""

    def precede(self, stream: Stream, /) -> None: ...

# banks.cc. Each record has the fields of its public class, in order.

def list_banks(client: Client, /) -> list[tuple[Any, ...]]: ...
def describe_bank(client: Client, bank: bytes | None, /) -> tuple[Any, ...]: ...
def usage(client: Client, bank: bytes | None, /) -> tuple[int, ...]: ...
def reserve(client: Client, size: int, bank: bytes | None, device: int, /) -> None: ...
def trim(client: Client, bank: bytes | None, /) -> None: ...
def reset_peak(client: Client, bank: bytes | None, /) -> None: ...
def set_limit(client: Client, which: int, size: int, bank: bytes | None, /) -> int: ...
def get_allocator(client: Client, bank: bytes | None, is_sole: bool, /) -> tuple[int, int, int]: ...
def keep_forever(value: object, /) -> None: ...
def parse_size(text: bytes, /) -> int: ...
def describe_device(device: int, /) -> tuple[str, str, int, int]: ...
def physical_memory() -> int: ...

# shares.cc. A tensor is its name, dtype, item size, shape, offset and strides.

TensorIn: TypeAlias = tuple[bytes, bytes, int, list[int], int, list[int]]
TensorOut: TypeAlias = tuple[str, str, int, tuple[int, ...], int, tuple[int, ...]]

def list_shares(client: Client, /) -> list[tuple[Any, ...]]: ...
def has_share(client: Client, name: bytes, /) -> bool: ...
def find_share_bank(client: Client, name: bytes, /) -> int | None: ...
def publish(
    block: Block,
    name: bytes,
    tensors: list[TensorIn],
    metadata: list[tuple[bytes, bytes]],
    replace: bool,
    public: bool,
    keep: bool,
    /,
) -> int:
    """The block is gone afterwards, even if this raises."""

def attach(
    client: Client, name: bytes, device: int, wait_ms: int, newer_than: int, /
) -> tuple[Block, list[TensorOut], list[tuple[str, str]]]: ...
def unpublish(client: Client, name: bytes, /) -> None: ...

# kernels.cc. Call `load_kernels` before the others.

def load_kernels(path: bytes, /) -> None: ...
def create_kernel(source: bytes, architecture: int, /) -> int: ...
def launch_kernel(
    kernel: int,
    stream: Stream,
    operands: list[tuple[int, int, int, int]],
    output_count: int,
    sideband: int,
    sideband_bytes: int,
    *options: int,
) -> None: ...
def describe_sides(device: int, /) -> tuple[list[int], int, str | None]: ...
