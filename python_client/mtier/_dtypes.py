"""The forms in which a floating tensor can be stored, and libmtier's numbers for types."""

from __future__ import annotations

import functools

import torch

from mtier import _cuda, _layout
from mtier.errors import MTierInvalidArgumentError


class ScaledFp8:
    """The type of `mtier.scaled_fp8`, which has no other instance."""

    def __repr__(self) -> str:
        return "mtier.scaled_fp8"

    def __reduce__(self) -> str:
        return "scaled_fp8"


#: As a `dtype=`: one byte for each element, and a scale for each 16, so that any range fits.
scaled_fp8 = ScaledFp8()

StoredDtype = torch.dtype | ScaledFp8
#: The mtier_dtype of a transfer's tensors, and that of its blocks.
Cast = tuple[int, int]
NO_CAST = (0, 0)

# <mtier/dtype.h>. Older versions of PyTorch lack some.
_FLOATS = ("float64", "float32", "float16", "bfloat16", "float8_e5m2", "float8_e4m3fn")
_OTHERS = ("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
_CODES = {f"torch.{name}": code for code, name in enumerate(_FLOATS + _OTHERS, 1)}
_E4M3_SATURATED = 64
_SCALED = 65
_IN_RECORD = 240
_HEADER_BYTES = 16


@functools.cache
def code(dtype: torch.dtype) -> int:
    return _CODES.get(str(dtype), 0)


def narrowed(own: torch.dtype, wanted: StoredDtype | None) -> StoredDtype:
    """The form in which to store a tensor, given `offload`'s dtype."""
    if wanted is None:
        return own
    # PyTorch cannot convert to a packed type, and on a GPU the attempt may end the context.
    floating = isinstance(wanted, torch.dtype) and wanted.is_floating_point
    if wanted is not scaled_fp8 and (not floating or "_x2" in str(wanted)):
        raise MTierInvalidArgumentError(
            f"dtype is {wanted!r}. Give a floating type that is not packed, such as "
            "torch.bfloat16, or mtier.scaled_fp8"
        )
    width = _layout.item_size(wanted) if isinstance(wanted, torch.dtype) else 1
    return wanted if own.is_floating_point and width < _layout.item_size(own) else own


def stored_bytes(count: int, stored: StoredDtype) -> int:
    if isinstance(stored, torch.dtype):
        return count * _layout.item_size(stored)
    return count + -(-count // _IN_RECORD) * _HEADER_BYTES


def _rounds_doubles_once(stored: torch.dtype) -> bool:
    """As newer versions of PyTorch do. Older ones go by way of float32, and so does libmtier."""
    past_tie = 1 + torch.finfo(stored).eps / 2 + 2**-40
    double = torch.full((1,), past_tie, dtype=torch.float64, device=_cuda.CPU)
    return not torch.equal(double.to(stored).float(), double.float().to(stored).float())


@functools.cache
def cast(own: torch.dtype, stored: StoredDtype) -> Cast:
    """NO_CAST if there is nothing to do, or if only PyTorch can do it."""
    if not isinstance(stored, torch.dtype):
        return code(own), _SCALED
    if stored is own or not code(stored):
        return NO_CAST
    if own is torch.float64 and _rounds_doubles_once(stored):
        return NO_CAST
    if str(stored) == "torch.float8_e4m3fn":
        # PyTorch used to make NaN of what is too large, and now saturates.
        too_large = torch.full((1,), 1e3, dtype=torch.float32, device=_cuda.CPU)
        if too_large.to(stored).float().isfinite():
            return code(own), _E4M3_SATURATED
    return code(own), code(stored)
