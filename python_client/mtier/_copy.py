"""Describes a copy between a tensor of the program's and a stored one, for the native module."""

from __future__ import annotations

from typing import Any

import torch

from mtier import _dtypes, _layout
from mtier._cuda import CPU
from mtier._dtypes import NO_CAST
from mtier._layout import PLAIN_TYPES, item_size
from mtier._library import HOST, native
from mtier._pending import DONE
from mtier.errors import MTierInvalidArgumentError

_ONE_RUN: list[tuple[int, int]] = []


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


class Copy:
    """Making one checks and describes the tensor. `pair` then gives it its other end.

    Every transfer runs both for each of its tensors, so they ask PyTorch as little as they can.
    """

    __slots__ = (
        *("address", "block", "cast", "copied_bytes", "device", "dtype", "given", "is_dense"),
        *("is_watched", "name", "ordinal", "pending", "shape", "size", "span", "stored"),
        *("strides", "tensor", "used"),
    )

    def __init__(self, given: Any, name: str) -> None:
        """`name` is "dst_tensor" for a read."""
        #: What the program passed, and the plain tensor that stands for it.
        self.given = tensor = given
        if type(given) not in PLAIN_TYPES:
            tensor = (_layout.writable if name == "dst_tensor" else _layout.plain)(given, name)
        self.tensor: torch.Tensor = tensor
        #: What the transfer reads or writes: that tensor, or a temporary.
        self.used: torch.Tensor = tensor
        self.name = name
        self.pending = DONE
        #: How a non-blocking write is sure of its values: it watches the tensor, or has copied it.
        self.is_watched, self.copied_bytes = False, 0
        try:
            self.address: int = tensor.data_ptr()
            self.shape: torch.Size = tensor.shape
        except RuntimeError:  # it is sparse, nested or wrapped
            _layout.check_movable(tensor, name)
            raise
        self.dtype: torch.dtype = tensor.dtype
        width = item_size(self.dtype)
        if tensor.is_cpu:
            self.device, self.ordinal = CPU, HOST
        else:
            self.device, self.ordinal = tensor.device, tensor.get_device()
            width *= tensor.is_cuda
        if not width or self.address == tensor.storage_offset() * width:
            _layout.check_movable(tensor, name)
        self.size: int = tensor.numel() * width
        #: Those of a tensor that has its dimension order, and no gaps.
        self.strides = strides = tensor.stride()
        if not tensor.is_contiguous():
            self.strides = _layout.dense(self.shape, strides)
        #: Whether its bytes are those of such a tensor.
        self.is_dense = self.strides is strides and not (
            tensor.is_neg() or (self.dtype.is_complex and tensor.is_conj())
        )

    def pair(self, stored: Stored, block: native.Block) -> None:
        """Leaves `span` None if a transfer cannot use the tensor as it is."""
        self.stored, self.block = stored, block
        if self.shape != stored._shape or self.dtype is not stored._dtype:
            raise MTierInvalidArgumentError(
                f"{self.name} has shape {tuple(self.shape)} and {self.dtype}. Give one like the "
                f"remote tensor: shape {tuple(stored._shape)} and {stored._dtype}"
            )
        self.cast = NO_CAST
        self.span: native.Span | None = None
        if not self.is_dense or (block.viewed and 0 <= self.address - block.address < block.size):
            return
        if self.strides == stored._strides and self.dtype is stored._stored_dtype:
            self.span = block, stored._offset, self.address, self.size, _ONE_RUN
        elif _layout.alike(self.shape, self.strides, stored.stride()) and self._can_cast():
            self.use(self.tensor)

    def _can_cast(self) -> bool:
        """A cast is a kernel for each span, so it takes only one."""
        stored = self.stored
        return self.dtype is stored._stored_dtype or (
            _dtypes.cast(self.dtype, stored._stored_dtype) != NO_CAST
            and stored.stride() == stored._strides
            and self.address % item_size(self.dtype) == 0
        )

    def temporary_dtype(self) -> torch.dtype:
        """The smallest that PyTorch can convert the tensor to, and a transfer can use."""
        stored = self.stored._stored_dtype
        return stored if isinstance(stored, torch.dtype) else self.dtype

    def use(self, tensor: torch.Tensor) -> None:
        """`tensor` has no gaps, and the dimension order of the stored one."""
        stored, form = self.stored, self.stored._stored_dtype
        self.used, self.cast = tensor, _dtypes.cast(tensor.dtype, form)
        run, repeats = _layout.runs(self.shape, stored._strides, tensor.element_size())
        length = _dtypes.stored_bytes(run, form)
        self.span = self.block, stored._offset, tensor.data_ptr(), length, repeats
