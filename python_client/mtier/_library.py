"""Finds libmtier and the native module over it, and loads them on first use."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import functools
import importlib.util
import os
import sys
import types
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from mtier import _torch
from mtier.errors import MTierNotInitializedError

_SONAME = "libmtier.so.0"
_MODULE = "mtier_python.abi3.so"
_IN_WHEEL = Path(__file__).parents[1] / "mtier_native" / "lib"
_IN_ENVIRONMENT = Path(sys.prefix, "lib")
_RTLD_DI_ORIGIN, _PATH_MAX = 6, 4096

# From <mtier/mtier.h>.
HOST = -1
FOR_SHARE = 0x2
ADDRESSABLE = 0x4
#: The largest size of anything, and so also MTIER_NO_LIMIT.
MAX_BYTES = 1 << 50


def library_path() -> str:
    """Where libmtier is, or its bare name for the loader to search for."""
    if given := os.environ.get("MTIER_LIB_PATH"):
        return os.path.join(given, _SONAME) if os.path.isdir(given) else given
    return _find(_SONAME, _IN_WHEEL, _IN_ENVIRONMENT) or _SONAME


def _find(name: str, *directories: Path) -> str | None:
    found = [directory / name for directory in directories if (directory / name).exists()]
    return str(found[0]) if found else None


def _directory_of(library: ctypes.CDLL) -> Path:
    """Where the loader found it."""
    found = ctypes.create_string_buffer(_PATH_MAX)
    ctypes.CDLL(None).dlinfo(ctypes.c_void_p(library._handle), _RTLD_DI_ORIGIN, found)
    return Path(os.fsdecode(found.value))


def _load() -> types.ModuleType:
    try:
        # The module then links to this one, whatever its own paths say.
        beside = _directory_of(ctypes.CDLL(library_path()))
        path = _find(_MODULE, _IN_WHEEL, beside, _IN_ENVIRONMENT) or beside / _MODULE
        spec = importlib.util.spec_from_file_location("mtier._native", path)
        assert spec is not None
        return importlib.util.module_from_spec(spec)
    except (OSError, ImportError) as error:
        remedy = "Install mtier's wheel, run scripts/setup, or set MTIER_LIB_PATH to it"
        if "GLIBC" in str(error):
            remedy = (
                "It was built on a newer system. Build mtier on this one, or, if the old library "
                "is conda's, run: conda install -c conda-forge libstdcxx-ng"
            )
        raise MTierNotInitializedError(f"cannot load libmtier: {error}. {remedy}") from None


@functools.cache
def load_nvrtc() -> None:
    """The library takes one that is loaded, and not every PyTorch loads its own at the start."""
    package, major = Path(torch.__file__).parent, (torch.version.cuda or "").partition(".")[0]
    patterns = (f"lib/libnvrtc*.so.{major}*", f"../nvidia/*/lib/libnvrtc.so.{major}*")
    for path in (path for pattern in patterns if major for path in sorted(package.glob(pattern))):
        if "builtins" not in path.name:
            with contextlib.suppress(OSError):
                ctypes.CDLL(str(path))
                return


_is_exiting = False


@atexit.register  # here, since one that an exit handler registers is never run
def _at_exit() -> None:
    global _is_exiting
    _is_exiting = True
    if "stop_releasing" in vars(native):
        native.stop_releasing()


def _first_use(name: str) -> object:
    if name.startswith("_"):  # Python's own tools look for these
        raise AttributeError(name)
    module = _load()
    if _is_exiting:
        module.stop_releasing()
    gpus = _torch.has_context, _torch.current_raw_stream
    _torch.when_cuda_starts(lambda: module.use_gpus(torch.cuda.device_count(), *gpus))
    vars(native).update(vars(module))
    vars(native).pop("__getattr__", None)
    return getattr(native, name)


if TYPE_CHECKING:
    from mtier import _native as native
else:
    native = types.ModuleType("mtier._native")
    native.__getattr__ = _first_use

__all__ = ["ADDRESSABLE", "FOR_SHARE", "HOST", "MAX_BYTES", "library_path", "load_nvrtc", "native"]
