"""Making kernels from CUDA text, and launching them on tensors."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Sequence
from typing import NamedTuple

import torch

from mtier import _client, _cuda, _dtypes
from mtier._library import HOST, library_path, load_nvrtc, native
from mtier.errors import MTierInvalidArgumentError, MTierUnsupportedError

COPY_KERNEL = 0

_MOST_UINT32 = (1 << 32) - 1
_LIKELIEST_ARCHITECTURE = 90


@functools.cache
def load_library() -> None:
    """Loads the libmtier_kernels beside libmtier, which is the one that libmtier loads."""
    beside = library_path()
    directory = os.path.dirname(os.path.realpath(beside)) if os.sep in beside else ""
    try:
        native.load_kernels(os.fsencode(os.path.join(directory, "libmtier_kernels.so.0")))
    except MTierUnsupportedError as error:
        raise MTierUnsupportedError(
            f"mtier's kernels cannot be loaded: {error}. Build mtier where the CUDA headers are"
        ) from None
    load_nvrtc()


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
    text = _client.text(decoded, "a kernel's text")
    named = re.fullmatch(r"sm_([1-9][0-9]{1,3})", str(architecture))
    if architecture is not None and named is None:
        raise MTierInvalidArgumentError(
            f'architecture is {architecture!r:.80}. Give one as "sm_90"'
        )
    load_library()
    return native.create_kernel(text, int(named[1]) if named else _usual_architecture())


class Options(NamedTuple):
    sideband_value: int = 0
    parallel_chunks: int = 0
    forced_sm_per_side: int = 0
    #: For measuring: each SM takes the other side's memory.
    wrong_side: bool = False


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
    operands = [
        (each.data_ptr(), each.numel(), _dtypes.code(each.dtype), each.element_size())
        for each in (*outputs, *inputs)
    ]
    stream = (0, HOST) if outputs[0].is_cpu else _cuda.raw_stream(outputs[0].device)
    address = 0 if sideband is None else sideband.data_ptr()
    size = 0 if sideband is None else sideband.numel() * sideband.element_size()
    load_library()
    # A negative id becomes one that no kernel has.
    native.launch_kernel(kernel_id % 2**64, stream, operands, len(outputs), address, size, *options)
