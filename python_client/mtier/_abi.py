"""libmtier through ctypes: <mtier/mtier.h> and <mtier/allocator.h> again, and nothing more.

No argument types are declared, since converting through them would double the cost of a call.
Callers pass ctypes values, or `bytes` for a pointer to constant data.
"""

from __future__ import annotations

import ctypes
import functools
import struct
from ctypes import POINTER, c_char_p, c_int32, c_size_t, c_uint32, c_uint64, c_void_p
from typing import NoReturn

from mtier import errors
from mtier._library import library_path as library_path  # noqa: PLC0414

TIMEOUT = 4
NOT_FOUND = 5
UNSUPPORTED = 9
WOULD_BLOCK = 100

#: The largest size of anything, and so also MTIER_NO_LIMIT.
MAX_BYTES = 1 << 50

PAGE_BYTES = 4096

HOST = -1
NO_WAIT = 0x1
FOR_SHARE = 0x2
ADDRESSABLE = 0x4
INLINE = 0x1
REPLACE = 0x1
PUBLIC = 0x2
TRANSIENT = 0x4
SOLE_ALLOCATOR = 0x1

MEMORY_LIMIT = 1
CACHE_LIMIT = 2
WIRED_LIMIT = 3

CONNECT_OPTIONS = struct.Struct("IIPPQ")
ALLOCATE_OPTIONS = struct.Struct("IIiI")
TRANSFER_OPTIONS = struct.Struct("IIPIiII")
ATTACH_OPTIONS = struct.Struct("IIQiIQ")
SPAN = struct.Struct("QQPQ")
STREAM = struct.Struct("Pi4x")

# An argument made this way is passed as it is, which is quicker than any other.
u64 = c_uint64.from_param
ZERO = c_size_t.from_param(0)
ONE = c_size_t.from_param(1)

#: Keeps an object for good, through the end of the interpreter too.
LEAK = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", ctypes.pythonapi))

_ERRORS: dict[int, type[errors.MTierError]] = {
    3: errors.MTierInvalidArgumentError,
    TIMEOUT: errors.MTierTimeoutError,
    NOT_FOUND: errors.MTierNotFoundError,
    6: errors.MTierAlreadyExistsError,
    7: errors.MTierPermissionError,
    8: errors.MTierOutOfMemoryError,
    UNSUPPORTED: errors.MTierUnsupportedError,
    14: errors.MTierServiceUnavailableError,
    15: errors.MTierDataLossError,
}


class BlockInfo(ctypes.Structure):
    _fields_ = (
        ("size", c_uint32),
        ("bank_id", c_uint32),
        ("bytes", c_uint64),
        ("address", c_void_p),
        ("device", c_int32),
        ("reserved", c_uint32),
    )


class Usage(ctypes.Structure):
    _fields_ = (
        ("size", c_uint32),
        ("reserved", c_uint32),
        ("active_bytes", c_uint64),
        ("leased_bytes", c_uint64),
        ("leases_taken", c_uint64),
        ("peak_bytes", c_uint64),
        ("cached_bytes", c_uint64),
        ("wired_bytes", c_uint64),
        ("memory_limit", c_uint64),
        ("cache_limit", c_uint64),
        ("wired_limit", c_uint64),
    )


class DeviceInfo(ctypes.Structure):
    _fields_ = (
        ("size", c_uint32),
        ("reserved", c_uint32),
        ("memory_bytes", c_uint64),
        ("name", ctypes.c_char * 256),
        ("uuid", ctypes.c_char * 64),
    )


class DaemonInfo(ctypes.Structure):
    _fields_ = (
        ("size", c_uint32),
        ("protocol_version", c_uint32),
        ("version", c_char_p),
        ("socket", c_char_p),
        ("boot_id", c_char_p),
        ("uptime_seconds", c_uint64),
        ("pid", c_uint32),
        ("client_count", c_uint32),
        ("bank_count", c_uint32),
        ("reserved", c_uint32),
    )


class BankInfo(ctypes.Structure):
    _fields_ = (
        ("size", c_uint32),
        ("id", c_uint32),
        ("name", c_char_p),
        ("kind", c_char_p),
        ("state", c_char_p),
        ("detail", c_char_p),
        ("capacity_bytes", c_uint64),
        ("leased_bytes", c_uint64),
        ("available_bytes", c_uint64),
        ("peak_bytes", c_uint64),
        ("reserve_bytes", c_uint64),
        ("fallbacks", POINTER(c_char_p)),
        ("fallback_count", c_uint32),
        ("overflow_bank_id", c_int32),
        ("written_bytes", c_uint64),
        ("read_bytes", c_uint64),
    )


class Tensor(ctypes.Structure):
    _fields_ = (
        ("size", c_uint32),
        ("rank", c_uint32),
        ("name", c_char_p),
        ("dtype", c_char_p),
        ("shape", POINTER(c_uint64)),
        ("strides", POINTER(c_uint64)),
        ("offset", c_uint64),
        ("item_bytes", c_uint64),
    )


class Metadata(ctypes.Structure):
    _fields_ = (
        ("key", POINTER(ctypes.c_char)),
        ("key_length", c_size_t),
        ("value", POINTER(ctypes.c_char)),
        ("value_length", c_size_t),
    )


class Manifest(ctypes.Structure):
    _fields_ = (
        ("size", c_uint32),
        ("tensor_count", c_uint32),
        ("tensors", POINTER(POINTER(Tensor))),
        ("metadata", POINTER(Metadata)),
        ("metadata_count", c_size_t),
    )


class ShareInfo(ctypes.Structure):
    _fields_ = (
        ("size", c_uint32),
        ("flags", c_uint32),
        ("name", c_char_p),
        ("bank", c_char_p),
        ("size_bytes", c_uint64),
        ("bank_id", c_uint32),
        ("uid", c_uint32),
        ("readers", c_uint32),
        ("reserved", c_uint32),
        ("version", c_uint64),
    )


class Share(ctypes.Structure):
    _fields_ = (
        ("size", c_uint32),
        ("block", c_uint64),
        ("info", POINTER(ShareInfo)),
        ("manifest", POINTER(Manifest)),
    )


class Allocator(ctypes.Structure):
    _fields_ = (
        ("size", c_uint32),
        ("reserved", c_uint32),
        ("allocate", c_void_p),
        ("release", c_void_p),
        ("record_stream", c_void_p),
    )


DaemonVisitor = ctypes.CFUNCTYPE(None, POINTER(DaemonInfo), c_void_p)
BankVisitor = ctypes.CFUNCTYPE(None, POINTER(BankInfo), c_void_p)
ShareVisitor = ctypes.CFUNCTYPE(None, POINTER(ShareInfo), c_void_p)


@functools.cache
def library() -> ctypes.CDLL:
    try:
        loaded = ctypes.CDLL(library_path())
        loaded.mtier_last_error.restype = c_char_p
    except (OSError, AttributeError) as error:
        remedy = "Install mtier's wheel, run scripts/setup, or set MTIER_LIB_PATH to it"
        if "GLIBC" in str(error):
            remedy = (
                "It was built on a newer system. Build mtier on this one, or, if the old library "
                "is conda's, run: conda install -c conda-forge libstdcxx-ng"
            )
        raise errors.MTierNotInitializedError(f"cannot load libmtier: {error}. {remedy}") from None
    loaded.mtier_disconnect.restype = None
    loaded.mtier_transfer_release.restype = None
    loaded.mtier_share_release.restype = None
    loaded.mtier_physical_memory.restype = c_uint64
    loaded.mtier_recommended_working_set.restype = c_uint64
    return loaded


def error_of(status: int, message: bytes, *, of_bank: bool = False) -> errors.MTierError:
    unknown_bank = of_bank and status == NOT_FOUND
    kind = errors.UnknownBankError if unknown_bank else _ERRORS.get(status, errors.MTierError)
    return kind(message.decode(errors="replace"))


def fail(status: int, *, of_bank: bool = False) -> NoReturn:
    """Raises for a status that this thread has just been given, by a call that may name a bank."""
    raise error_of(status, library().mtier_last_error(), of_bank=of_bank)


def check(status: int, *, of_bank: bool = False) -> None:
    if status:
        fail(status, of_bank=of_bank)


def text(value: str, what: str) -> bytes:
    """A C string that means what `value` does."""
    try:
        encoded = value.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        encoded = b"\0"
    if b"\0" in encoded:
        raise errors.MTierInvalidArgumentError(f"{value[:80]!r} cannot be {what}")
    return encoded
