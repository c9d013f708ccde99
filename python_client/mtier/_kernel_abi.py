"""libmtier_kernels through ctypes: <mtier/kernels.h> again, and nothing more."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import struct
from ctypes import c_char_p, c_uint8, c_uint32
from pathlib import Path

import torch

from mtier import _abi
from mtier.errors import MTierUnsupportedError

COPY_KERNEL = 0
WRONG_SIDE = 0x1

OPERAND = struct.Struct("PQII")
LAUNCH = struct.Struct("II16sPPIIPQqII")

_SONAME = "libmtier_kernels.so.0"


class SidesInfo(ctypes.Structure):
    _fields_ = (
        ("size", c_uint32),
        ("sm_count", c_uint32),
        ("mask", c_uint32),
        ("reserved", c_uint32),
        ("unclear", c_char_p),
        ("sm_sides", c_uint8 * 512),
    )


@functools.cache
def load_pytorchs_nvrtc() -> None:
    """The library takes one that is loaded, and not every PyTorch loads its own at the start."""
    package, major = Path(torch.__file__).parent, (torch.version.cuda or "").partition(".")[0]
    patterns = (f"lib/libnvrtc*.so.{major}*", f"../nvidia/*/lib/libnvrtc.so.{major}*")
    for path in (path for pattern in patterns if major for path in sorted(package.glob(pattern))):
        if "builtins" not in path.name:
            with contextlib.suppress(OSError):
                ctypes.CDLL(str(path))
                return


@functools.cache
def library() -> ctypes.CDLL:
    """The one beside libmtier, which is the one that libmtier loads."""
    beside = _abi.library_path()
    directory = os.path.dirname(os.path.realpath(beside)) if os.sep in beside else ""
    try:
        loaded = ctypes.CDLL(os.path.join(directory, _SONAME))
    except OSError as error:
        raise MTierUnsupportedError(
            f"mtier's kernels cannot be loaded: {error}. Build mtier where the CUDA headers are"
        ) from None
    loaded.mtier_kernels_last_error.restype = c_char_p
    load_pytorchs_nvrtc()
    return loaded


def check(status: int) -> None:
    if status:
        raise _abi.error_of(status, library().mtier_kernels_last_error())
