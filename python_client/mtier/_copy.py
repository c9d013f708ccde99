"""Describes a copy between a tensor of the program's and a stored one, for the native module."""

from __future__ import annotations

import functools

import torch

from mtier import _dtypes, _layout
from mtier._layout import PLAIN_TYPES, item_size
from mtier._library import native
from mtier.errors import MTierInvalidArgumentError

#: What messages call the program's tensor.
SOURCE, TARGET = "the tensor", "dst_tensor"


class Stored:
    """Where the elements of a remote tensor lie. `native.new_stored` makes one."""

    __slots__ = (
        "_bank_id",
        "_block",
        "_device",
        "_dtype",
        "_is_part",
        "_offset",
        "_shape",
        "_stored_dtype",
        "_strides",
    )

    _block: native.Block | None
    _bank_id: int
    _shape: torch.Size
    _strides: _layout.Strides
    _dtype: torch.dtype
    _stored_dtype: _dtypes.StoredDtype
    #: An ordinal.
    _device: int
    #: A part starts `_offset` bytes into its block, and may have gaps.
    _is_part: bool
    _offset: int

    def stride(self) -> _layout.Strides:
        """The strides of the tensor that `prefetch` makes."""
        return _layout.dense(self._shape, self._strides)

    def _place(self) -> _layout.Place:
        stored = self._stored_dtype
        size = item_size(stored) if isinstance(stored, torch.dtype) else 1
        return _layout.Place(self._shape, self._strides, self._offset // size)


as_source = functools.partial(_layout.plain, name=SOURCE)
as_target = functools.partial(_layout.writable, name=TARGET)


def stored_form(copy: native.Copy, dtype: _dtypes.StoredDtype | None) -> native.Form:
    """How to store its tensor with no gaps, and as `dtype` if that is narrower."""
    stored = copy.dtype if dtype is None else _dtypes.narrowed(copy.dtype, dtype)
    strides = copy.strides if copy.is_plain else _layout.dense(copy.shape, copy.strides)
    return strides, stored, _dtypes.stored_bytes(copy.shape.numel(), stored)


def reconcile(copy: native.Copy, name: str) -> None:
    """For a copy whose two ends do not plainly have the same bytes.

    It checks them, and leaves `copy.used` None if the copy needs a temporary.
    """
    stored, block, tensor = copy.stored, copy.block, copy.tensor
    if copy.shape != stored._shape or copy.dtype is not stored._dtype:
        raise MTierInvalidArgumentError(
            f"{name} has shape {tuple(copy.shape)} and {copy.dtype}. Give one like the "
            f"remote tensor: shape {tuple(stored._shape)} and {stored._dtype}"
        )
    if name is TARGET and _layout.overlaps_itself(tensor):
        raise MTierInvalidArgumentError(
            "several elements of dst_tensor share memory, as after expand(). Give a clone"
        )
    strides, address = stored.stride(), tensor.data_ptr()
    # A cast is a kernel for each span, so it takes only one.
    castable = copy.dtype is stored._stored_dtype or (
        _dtypes.cast(copy.dtype, stored._stored_dtype) != _dtypes.NO_CAST
        and strides == stored._strides
        and address % item_size(copy.dtype) == 0
    )
    views_the_block = block.viewed and 0 <= address - block.address < block.size
    if castable and _layout.is_laid_out(tensor, strides) and not views_the_block:
        use(copy, tensor)


def temporary_dtype(copy: native.Copy) -> torch.dtype:
    """The smallest that PyTorch can convert the tensor to, and a transfer can use."""
    stored = copy.stored._stored_dtype
    return stored if isinstance(stored, torch.dtype) else copy.dtype


def use(copy: native.Copy, tensor: torch.Tensor) -> None:
    """`tensor` has no gaps, and the dimension order of the stored one."""
    form = copy.stored._stored_dtype
    run, repeats = _layout.runs(copy.shape, copy.stored._strides, tensor.element_size())
    copy.use(tensor, _dtypes.stored_bytes(run, form), repeats, _dtypes.cast(tensor.dtype, form))


def writing(stored: Stored, block: native.Block, tensor: torch.Tensor) -> native.Copy:
    copy = native.describe(tensor, PLAIN_TYPES, as_source)
    if not copy.pair(stored, block):
        reconcile(copy, SOURCE)
    return copy
