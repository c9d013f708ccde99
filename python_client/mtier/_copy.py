"""Describes a copy between a tensor of the program's and a stored one, for the native module."""

from __future__ import annotations

from typing import Any

import torch

from mtier import _dtypes, _layout
from mtier._layout import PLAIN_TYPES, item_size
from mtier._library import native
from mtier.errors import MTierInvalidArgumentError

#: What messages call the program's tensor.
SOURCE, TARGET = "the tensor", "dst_tensor"


class Stored:
    """Where the elements of a remote tensor lie."""

    # Most remote tensors never change these, and are quicker to make without setting them.
    _offset = 0
    _is_part = False

    def __init__(
        self,
        block: native.Block,
        shape: torch.Size,
        strides: _layout.Strides,
        dtype: torch.dtype,
        stored_dtype: _dtypes.StoredDtype,
        device: torch.device,
        offset: int | None = None,
    ) -> None:
        """With an `offset`, in bytes, it is a part of the block. A part may have gaps."""
        self._block: native.Block | None = block
        self._bank_id = block.bank_id
        self._shape = shape
        self._strides = strides
        self._dtype = dtype
        self._stored_dtype = stored_dtype
        self._device = device
        if offset is not None:
            self._offset, self._is_part = offset, True

    def stride(self) -> _layout.Strides:
        """The strides of the tensor that `prefetch` makes."""
        return _layout.dense(self._shape, self._strides)

    def _place(self) -> _layout.Place:
        stored = self._stored_dtype
        size = item_size(stored) if isinstance(stored, torch.dtype) else 1
        return _layout.Place(self._shape, self._strides, self._offset // size)


def describe(given: Any, name: str) -> native.Copy:
    """Raises unless it is a tensor that can be moved."""
    tensor = given
    if type(given) not in PLAIN_TYPES:
        tensor = (_layout.writable if name is TARGET else _layout.plain)(given, name)
    try:
        return native.describe(given, tensor)
    except RuntimeError:
        _layout.check_movable(tensor, name)  # which says why
        raise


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
    copy = describe(tensor, SOURCE)
    if not copy.pair(stored, block):
        reconcile(copy, SOURCE)
    return copy
