"""Making kernels from CUDA text, and launching them on tensors."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Sequence
from ctypes import byref, c_uint64, c_void_p
from typing import NamedTuple

import torch

from mtier import _abi, _cuda, _dtypes, _kernel_abi
from mtier._client import interruptibly
from mtier.errors import MTierInvalidArgumentError

_MOST_UINT32 = (1 << 32) - 1
_LIKELIEST_ARCHITECTURE = 90


def _usual_architecture() -> int:
    """Asking the driver would start CUDA, which a process that has yet to fork must not do."""
    if not _cuda.in_use():
        return _LIKELIEST_ARCHITECTURE
    major, minor = torch.cuda.get_device_capability()
    return 10 * major + minor


def create_kernel(source: str | bytes, *, architecture: str | None = None) -> int:
    """Compiles an elementwise kernel, or finds it in the cache, and returns its id.

        double = mtier.cuda.create_kernel(
            "__device__ void element(int64_t index, int64_t sideband, float& out, float in) {"
            "  out = 2 * in; }")
        torch.ops.mtier.one_to_one(double, y, x)

    The same text gives the same id. This needs NVRTC and no GPU, so a login node can check the text
    and, given the `architecture` of other nodes as "sm_90", fill the cache for them.

    Raises:
        MTierInvalidArgumentError: The text does not compile. The message holds NVRTC's log.
    """
    if not isinstance(source, (str, bytes)):
        raise MTierInvalidArgumentError(f"source is a {type(source).__name__}. Give CUDA text")
    decoded = source if isinstance(source, str) else source.decode(errors="surrogateescape")
    text = _abi.text(decoded, "a kernel's text")
    named = re.fullmatch(r"sm_([1-9][0-9]{1,3})", str(architecture))
    if architecture is not None and named is None:
        raise MTierInvalidArgumentError(
            f'architecture is {architecture!r:.80}. Give one as "sm_90"'
        )
    create, kernel = _kernel_abi.library().mtier_create_kernel, c_uint64()
    number = int(named[1]) if named else _usual_architecture()
    interruptibly(lambda: _kernel_abi.check(create(text, number, byref(kernel))))
    return kernel.value


class Options(NamedTuple):
    sideband_value: int = 0
    parallel_chunks: int = 0
    forced_sm_per_side: int = 0
    flags: int = 0


def _stream_of(device: torch.device) -> bytes:
    stream = _cuda.current_stream_of(device)
    return _abi.STREAM.pack(0, _abi.HOST) if stream is None else _cuda.pack([stream])


def launch(
    kernel_id: int,
    outputs: Sequence[torch.Tensor],
    inputs: Sequence[torch.Tensor],
    sideband: torch.Tensor | None,
    options: Options,
) -> None:
    """On the current stream. The tensors are contiguous and on one device; one is an output."""
    for name in ("parallel_chunks", "forced_sm_per_side"):
        if not 0 <= (value := getattr(options, name)) <= _MOST_UINT32:
            raise MTierInvalidArgumentError(f"{name} is {value}. Give a count, or 0")
    operand = _kernel_abi.OPERAND
    operands = b"".join(
        operand.pack(each.data_ptr(), each.numel(), _dtypes.code(each.dtype), each.element_size())
        for each in (*outputs, *inputs)
    )
    first = ctypes.cast(operands, c_void_p).value or 0  # type: ignore[arg-type]
    packed = _kernel_abi.LAUNCH.pack(
        _kernel_abi.LAUNCH.size,
        options.flags,
        _stream_of(outputs[0].device),
        first,
        first + len(outputs) * operand.size,
        len(outputs),
        len(inputs),
        0 if sideband is None else sideband.data_ptr(),
        0 if sideband is None else sideband.numel() * sideband.element_size(),
        options.sideband_value,
        options.parallel_chunks,
        options.forced_sm_per_side,
    )
    _kernel_abi.check(_kernel_abi.library().mtier_launch_kernel(c_uint64(kernel_id), packed))
