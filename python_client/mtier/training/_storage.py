"""Tensors as views of storages. Memory is freed only with a whole storage, so those are moved."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from mtier import _aliases, _layout, _torch

Storage = torch.UntypedStorage


class View(NamedTuple):
    """How a tensor's elements lie in its storage."""

    dtype: torch.dtype
    offset: int
    shape: Sequence[int]
    strides: Sequence[int]
    #: The bits by which PyTorch puts off conjugating and negating.
    conj: bool = False
    neg: bool = False

    @staticmethod
    def of(t: torch.Tensor) -> View:
        return View(t.dtype, int(t.storage_offset()), t.shape, t.stride(), t.is_conj(), t.is_neg())

    def on(self, storage: Storage) -> torch.Tensor:
        tensor = torch.empty(0, dtype=self.dtype, device=storage.device)
        tensor.set_(storage, self.offset, self.shape, self.strides)
        self.set_bits(tensor)
        return tensor

    def set_bits(self, tensor: torch.Tensor) -> None:
        _torch.set_conj(tensor, self.conj)
        _torch.set_neg(tensor, self.neg)


class WeakStorage:
    # PyTorch's StorageWeakRef has its `__del__` in Python, which can swallow a Ctrl-C.
    __slots__ = ("__del__", "_pointer")

    def __init__(self, storage: Storage) -> None:
        self._pointer = _torch.weak_pointer(storage)
        self.__del__ = functools.partial(_torch.free_weak_pointer, self._pointer)

    def get(self) -> Storage | None:
        """The storage, for as long as anything else keeps it."""
        return _torch.storage_from_weak(self._pointer)


def of(tensor: torch.Tensor) -> Storage | None:
    """Its storage, if its elements simply lie there, on the CPU or a GPU."""
    if (
        _aliases.is_wrapper(tensor)
        or tensor.layout is not torch.strided
        or tensor.is_nested
        or tensor.is_quantized
        or not (tensor.is_cpu or tensor.is_cuda)
    ):
        return None
    try:
        storage = tensor.untyped_storage()
        return storage if storage.data_ptr() and storage.nbytes() else None
    except RuntimeError:  # it is wrapped by a transform
        return None


def key_of(tensor: torch.Tensor) -> int | None:
    """Equal for tensors over one such storage."""
    return None if (storage := of(tensor)) is None else _torch.storage_key(storage)


def bytes_of(value: Any) -> int:
    """Of a tensor's own elements."""
    if not isinstance(value, torch.Tensor):
        return 0
    local = _torch.local_shard(value) if _layout.is_distributed(value) else value
    return local.numel() * local.element_size()


def is_foreign(storage: Storage) -> bool:
    """Whether the memory has another owner, such as NumPy or a file, which may use it unseen."""
    return not storage.resizable()


def is_shared(storage: Storage) -> bool:
    """Whether other processes may map it."""
    return storage.device.type == "cpu" and bool(storage.is_shared())


def note_address_taken(storage: Storage) -> None:
    """The program has taken its address, and may use that at any time."""
    vars(storage)["mtier_address_taken"] = True


def is_address_taken(storage: Storage) -> bool:
    return "mtier_address_taken" in vars(storage)


def fills(tensor: torch.Tensor, size: int) -> bool:
    """Whether its elements are all that a storage of that size holds."""
    return tensor.nbytes == size and _aliases.is_dense(tensor)


def is_pageable(tensor: torch.Tensor) -> bool:
    """Whether it would come back the same. Scalars, such as counts of steps, are not worth it."""
    return (
        type(tensor) is torch.Tensor
        and tensor.dim() > 0
        and not (tensor.requires_grad or vars(tensor))
        and (storage := of(tensor)) is not None
        and fills(tensor, storage.nbytes())
        and not is_shared(storage)
    )


def holders(storage: Storage) -> int:
    """How many tensors view it."""
    return _torch.storage_use_count(_torch.storage_key(storage)) - 1


def flat(storage: Storage, dtype: torch.dtype = torch.uint8) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage)


def wrapped(tensor: Any) -> dict[str, Any] | None:
    """The inner tensors of a subclass such as DTensor, by attribute. None for any other value."""
    if not hasattr(type(tensor), "__tensor_flatten__"):
        return None
    return {name: getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]}


def parts(value: object) -> Iterator[torch.Tensor]:
    """The tensors that have its elements: itself, or those that it wraps."""
    if (inner := wrapped(value)) is not None:
        for part in inner.values():
            yield from parts(part)
    elif isinstance(value, torch.Tensor):
        yield value


def map_parts(change: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    """`value` with each of its parts changed. If none does change, it is `value` itself."""
    if (inner := wrapped(value)) is None:
        return change(value) if isinstance(value, torch.Tensor) else value
    changed = {name: map_parts(change, part) for name, part in inner.items()}
    if all(changed[name] is inner[name] for name in inner):
        return value
    context = value.__tensor_flatten__()[1]
    return type(value).__tensor_unflatten__(changed, context, value.shape, value.stride())


def nothing_like(tensor: torch.Tensor) -> torch.Tensor:
    """What `tensor.data` can be set to, so that it has no memory."""
    with _torch.inference_mode(tensor.is_inference()):
        return torch.empty(0, dtype=tensor.dtype, device=tensor.device)
