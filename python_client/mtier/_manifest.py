"""Where each tensor of a share lies, to and from the native module's records."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import torch

from mtier import _layout
from mtier._library import native
from mtier._tree import Tree
from mtier.errors import MTierUnsupportedError

#: The metadata that holds each field of a `Tree`.
_TREE_KEYS = "mtier.tree", "mtier.kinds"

#: Elements that lie together: the offset of the first, their count, and their dtype.
Run = tuple[int, int, torch.dtype]


class Entry(NamedTuple):
    """Tensors with equal entries are one tensor."""

    offset: int
    shape: tuple[int, ...]
    strides: _layout.Strides
    dtype: torch.dtype

    @property
    def run(self) -> Run:
        """Tensors with equal runs, such as a matrix and its transpose, have one storage."""
        return self.offset, math.prod(self.shape), self.dtype


class Manifest(NamedTuple):
    entries: dict[str, Entry]
    tree: Tree


def _identity(tensor: torch.Tensor, strides: _layout.Strides) -> object:
    """Equal for tensors whose stored bytes would be the same bytes, such as a transpose's."""
    whole = _layout.is_laid_out(tensor, strides)
    view = None if whole else (tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg())
    return tensor.device, tensor.data_ptr(), tensor.numel(), tensor.dtype, view


def lay_out(
    tensors: dict[str, torch.Tensor], alignment: int
) -> tuple[dict[str, Entry], list[str], int]:
    """An entry for each tensor, the names of the tensors to copy, and the bytes needed."""
    entries: dict[str, Entry] = {}
    offsets: dict[object, int] = {}
    distinct: list[str] = []
    size = 0
    for name, tensor in tensors.items():
        strides = _layout.dense(tensor.shape, tensor.stride())
        # Empty tensors all have the same address, and are not tied for that.
        identity = _identity(tensor, strides) if tensor.numel() else name
        if identity not in offsets:
            offsets[identity] = size
            distinct.append(name)
            size += -(-tensor.numel() * tensor.element_size() // alignment) * alignment
        entries[name] = Entry(offsets[identity], tuple(tensor.shape), strides, tensor.dtype)
    return entries, distinct, size


def to_record(manifest: Manifest) -> tuple[list[native.TensorIn], list[tuple[bytes, bytes]]]:
    tensors = []
    for name, (offset, shape, strides, dtype) in manifest.entries.items():
        dtype_name, size = str(dtype).removeprefix("torch.").encode(), _layout.item_size(dtype)
        tensors.append((name.encode(), dtype_name, size, list(shape), offset, list(strides)))
    pairs = [(key.encode(), text.encode()) for key, text in zip(_TREE_KEYS, manifest.tree) if text]
    # Hugging Face's loaders refuse a pulled file that has other metadata and not this.
    return tensors, pairs and [*pairs, (b"format", b"pt")]


@functools.lru_cache
def _dtype(name: str, item_bytes: int) -> torch.dtype:
    dtype = vars(torch).get(name)
    if (
        not isinstance(dtype, torch.dtype)
        or _layout.is_quantized(dtype)
        or _layout.item_size(dtype) != item_bytes
    ):
        raise MTierUnsupportedError(
            f"the share holds the dtype {name!r:.80} of {item_bytes} bytes, which PyTorch "
            f"{torch.__version__} cannot view. Upgrade PyTorch"
        )
    return dtype


def from_record(tensors: list[native.TensorOut], metadata: list[tuple[str, str]]) -> Manifest:
    entries = {
        name: Entry(offset, shape, strides, _dtype(dtype, item_bytes))
        for name, dtype, item_bytes, shape, offset, strides in tensors
    }
    return Manifest(entries, Tree(*map(dict(metadata).get, _TREE_KEYS)))
