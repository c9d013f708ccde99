"""All that differs between CPU and CUDA tensors. Events and copy streams are libmtier's."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from mtier import _torch
from mtier._library import HOST, native
from mtier.errors import MTierInvalidArgumentError, MTierUnsupportedError

Stream = torch.cuda.Stream
#: As callers may give it.
StreamRef = torch.Stream
DeviceRef = torch.device | str | int

CPU = torch.device("cpu")


#: Whether this process may have work on a stream.
in_use: Callable[[], bool] = torch.cuda.is_initialized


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
    return HOST if device.type == "cpu" else device.index


def device_at(number: int) -> torch.device:
    return CPU if number == HOST else torch.device("cuda", number)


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


def _check_device(stream: Stream, device: torch.device) -> None:
    if stream.device != device:
        raise MTierInvalidArgumentError(
            f"the stream is on {stream.device} and the tensor on {device}. "
            "Give a stream of the tensor's GPU"
        )


def raw_stream(device: torch.device, stream: Stream | None = None) -> native.Stream:
    """The stream that work on a GPU's tensor follows, as the native module takes it."""
    index = device.index
    if stream is None:
        return _torch.current_raw_stream(index), index
    _check_device(stream, device)
    return stream.cuda_stream, index


def current_stream_of(device: torch.device) -> Stream | None:
    return None if device.type == "cpu" else torch.cuda.current_stream(device)


def working_on(
    device: torch.device, stream: Stream | None
) -> contextlib.AbstractContextManager[Any]:
    """Within this, PyTorch's work on `device` follows what a transfer would."""
    if stream is None or device.type == "cpu":
        return contextlib.nullcontext()
    _check_device(stream, device)
    return torch.cuda.stream(stream)


def empty(
    shape: Sequence[int],
    strides: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    stream: Stream | None,
) -> torch.Tensor:
    """Memory that a transfer which follows `stream` may write, for use on the current stream."""
    if stream is None or device.type == "cpu":
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)
    # The allocator hands out memory that earlier kernels on the same stream may still be using.
    with working_on(device, stream):
        tensor = torch.empty_strided(shape, strides, dtype=dtype, device=device)
    tensor.record_stream(torch.cuda.current_stream(device))
    return tensor


@functools.cache
def side_stream(device: torch.device) -> Stream:
    """For kernels that finish a prefetch, so that the caller's stream need not wait for it."""
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
