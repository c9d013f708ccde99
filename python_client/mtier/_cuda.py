"""All that differs between CPU and CUDA tensors. Events and copy streams are libmtier's."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from mtier import _abi, _torch
from mtier.errors import MTierInvalidArgumentError, MTierUnsupportedError

Stream = torch.cuda.Stream
#: As callers may give it.
StreamRef = torch.Stream
DeviceRef = torch.device | str | int

CPU = torch.device("cpu")


def in_use() -> bool:
    """Whether this process may have work on a stream."""
    return bool(torch.cuda.is_initialized())  # type: ignore[no-untyped-call]


def usable() -> bool:
    """Whether there is a GPU, and this is not a process forked after its first use."""
    return torch.cuda.device_count() > 0 and not _torch.in_bad_fork()


def require_gpu() -> None:
    if usable():
        return
    if torch.version.cuda is None:
        why = "this PyTorch was built without CUDA. Install a CUDA build"
    elif _torch.in_bad_fork():
        why = "CUDA does not work in a process forked after its first use. Use the spawn method"
    else:
        why = "PyTorch finds none. Check the NVIDIA driver, nvidia-smi and CUDA_VISIBLE_DEVICES"
    raise MTierUnsupportedError(f"this needs a GPU, and {why}")


def resolve(device: DeviceRef) -> torch.device:
    """The CPU, or one GPU that exists."""
    try:
        parsed = torch.device("cuda", device) if type(device) is int else torch.device(device)
    except (RuntimeError, TypeError, ValueError) as error:
        raise MTierInvalidArgumentError(f"{device!r} is not a device: {error}") from None
    if parsed.type == "cpu":
        return CPU
    count = torch.cuda.device_count()
    if parsed.type != "cuda" or (parsed.index or 0) >= count:
        raise MTierInvalidArgumentError(
            f"cannot use the device {parsed}: mtier works with the CPU and with CUDA GPUs, of "
            f"which PyTorch sees {count}"
        )
    index: int | None = parsed.index
    return torch.device("cuda", torch.cuda.current_device() if index is None else index)


def likeliest_gpu() -> torch.device:
    """The current GPU, unless this process uses only others.

    Each new thread starts on GPU 0, where a context would take memory from another rank.
    """
    current = torch.cuda.current_device()
    used = filter(_torch.has_context, (current, *range(torch.cuda.device_count())))
    return torch.device("cuda", next(used, current))


def device_in_use() -> torch.device:
    """That GPU, or the CPU if CUDA is not in use."""
    return likeliest_gpu() if in_use() else CPU


def names(given: DeviceRef, device: torch.device) -> bool:
    """Whether `given` may mean `device`. Plain "cuda" means any GPU."""
    return str(given) == device.type or resolve(given) == device


def ordinal(device: torch.device) -> int:
    return _abi.HOST if device.type == "cpu" else device.index


def checked_stream(stream: object) -> Stream:
    if isinstance(stream, torch.cuda.Stream):
        return stream
    given: Any = stream
    if not (isinstance(stream, torch.Stream) and given.device.type == "cuda"):
        raise MTierInvalidArgumentError(f"stream is {stream!r:.80}. Give a torch.cuda.Stream")
    return torch.cuda.Stream(  # type: ignore[no-untyped-call]
        stream_id=given.stream_id, device_index=given.device_index, device_type=given.device_type
    )


@functools.cache
def stream_at(handle: int, index: int) -> Stream:
    """The stream with this cudaStream_t."""
    if not handle:
        return torch.cuda.default_stream(index)
    return torch.cuda.ExternalStream(handle, index)  # type: ignore[no-untyped-call]


def frees_in_stream_order(tensor: torch.Tensor) -> bool:
    """Whether `record_stream` keeps its memory. It passes over what PyTorch did not allocate."""
    resizable = getattr(tensor.untyped_storage(), "resizable", bool)
    return resizable() and torch.cuda.get_allocator_backend() == "native"


def stream_for(tensor_device: torch.device, stream: Stream | None) -> Stream:
    """The stream that work on a GPU's tensor follows."""
    if stream is None:
        return torch.cuda.current_stream(tensor_device)
    if stream.device != tensor_device:
        raise MTierInvalidArgumentError(
            f"the stream is on {stream.device} and the tensor on {tensor_device}. "
            "Give a stream of the tensor's GPU"
        )
    return stream


def current_stream_of(device: torch.device) -> Stream | None:
    return None if device.type == "cpu" else torch.cuda.current_stream(device)


def current_streams(devices: Iterable[torch.device]) -> list[Stream]:
    """Of these GPUs and of the likeliest; none if CUDA is not in use."""
    if not in_use():
        return []
    return [torch.cuda.current_stream(device) for device in (likeliest_gpu(), *devices)]


def pack(streams: Iterable[Stream]) -> bytes:
    """As an array of mtier_stream, without repeats."""
    return b"".join({_abi.STREAM.pack(s.cuda_stream, s.device.index): None for s in streams})


def working_on(
    device: torch.device, stream: Stream | None
) -> contextlib.AbstractContextManager[Any]:
    """Within this, PyTorch's work on `device` follows what a transfer would."""
    if stream is None or device.type == "cpu":
        return contextlib.nullcontext()
    return torch.cuda.stream(stream_for(device, stream))


def empty(
    shape: Sequence[int],
    strides: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    stream: Stream | None,
) -> torch.Tensor:
    """Memory that a transfer which follows `stream` may write, for use on the current stream."""
    # The allocator hands out memory that earlier kernels on the same stream may still be using.
    with working_on(device, stream):
        tensor = torch.empty_strided(shape, strides, dtype=dtype, device=device)
    if stream is not None and device.type != "cpu":
        tensor.record_stream(torch.cuda.current_stream(device))
    return tensor


@functools.cache
def side_stream(device: torch.device) -> Stream:
    """For kernels that finish a prefetch, so that the caller's stream need not wait for it."""
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


class _DeviceBytes:
    def __init__(self, address: int, size: int, owner: object) -> None:
        self.owner = owner
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (address, False),
            "version": 2,
        }


def view_bytes(address: int, size: int, device: torch.device, owner: object) -> torch.Tensor:
    """GPU memory as a uint8 tensor that keeps `owner` alive."""
    tensor = torch.as_tensor(_DeviceBytes(address, size, owner), device=device)
    if tensor.data_ptr() != address:
        raise MTierUnsupportedError(
            f"PyTorch cannot view this bank from {device} without a copy. Use prefetch"
        )
    return tensor
