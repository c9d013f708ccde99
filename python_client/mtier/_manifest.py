"""Where each tensor of a share lies, to and from libmtier's records."""

from __future__ import annotations

import ctypes
import functools
from ctypes import POINTER, c_uint64
from typing import NamedTuple

import torch

from mtier import _abi, _layout
from mtier._tree import Tree
from mtier.errors import MTierUnsupportedError

ALIGNMENT = 256
#: The metadata that holds each field of a `Tree`.
_TREE_KEYS = b"mtier.tree", b"mtier.kinds"


class Entry(NamedTuple):
    """Tensors with equal entries are one tensor."""

    offset: int
    shape: tuple[int, ...]
    strides: _layout.Strides
    dtype: torch.dtype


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
    """An entry for each, the names of those to copy, and the bytes needed."""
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


def to_record(manifest: Manifest) -> _abi.Manifest:
    """An mtier_manifest, which keeps alive all that it points to."""
    tensors = [
        ctypes.pointer(
            _abi.Tensor(
                ctypes.sizeof(_abi.Tensor),
                len(shape),
                name.encode(),
                str(dtype).removeprefix("torch.").encode(),
                (c_uint64 * len(shape))(*shape),
                (c_uint64 * len(shape))(*strides),
                offset,
                _layout.item_size(dtype),
            )
        )
        for name, (offset, shape, strides, dtype) in manifest.entries.items()
    ]
    record = _abi.Manifest(ctypes.sizeof(_abi.Manifest), len(tensors))
    record.tensors = (POINTER(_abi.Tensor) * len(tensors))(*tensors)
    pairs = [(key, text.encode()) for key, text in zip(_TREE_KEYS, manifest.tree) if text]
    # Hugging Face's loaders refuse a pulled file that has other metadata and not this.
    pairs += [(b"format", b"pt")] if pairs else []
    buffers = [tuple(map(ctypes.create_string_buffer, pair)) for pair in pairs]
    items = [_abi.Metadata(key, len(key) - 1, value, len(value) - 1) for key, value in buffers]
    record.metadata, record.metadata_count = (_abi.Metadata * len(items))(*items), len(items)
    return record


@functools.lru_cache
def _dtype(name: bytes, item_bytes: int) -> torch.dtype:
    text = name.decode()
    dtype = vars(torch).get(text)
    if (
        not isinstance(dtype, torch.dtype)
        or _layout.is_quantized(dtype)
        or _layout.item_size(dtype) != item_bytes
    ):
        raise MTierUnsupportedError(
            f"the share holds the dtype {text!r:.80} of {item_bytes} bytes, which PyTorch "
            f"{torch.__version__} cannot view. Upgrade PyTorch"
        )
    return dtype


def from_record(record: _abi.Manifest) -> Manifest:
    entries = {}
    pointers = record.tensors
    for index in range(record.tensor_count):
        tensor = pointers[index][0]
        rank = tensor.rank
        entries[tensor.name.decode()] = Entry(
            tensor.offset,
            tuple(tensor.shape[:rank]),
            tuple(tensor.strides[:rank]),
            _dtype(tensor.dtype, tensor.item_bytes),
        )
    items = {item.key[: item.key_length]: item for item in record.metadata[: record.metadata_count]}
    found = map(items.get, _TREE_KEYS)
    texts = (item and item.value[: item.value_length].decode() for item in found)
    return Manifest(entries, Tree(*texts))
