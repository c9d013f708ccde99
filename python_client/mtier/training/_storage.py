"""Tensors as views of storages. Memory is freed only with a whole storage, so those are moved."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from mtier import _aliases, _layout, _torch
from mtier.errors import MTierUnsupportedError

Storage = torch.UntypedStorage
T = TypeVar("T", bound=torch.Tensor)


def require_recent_pytorch(helper: str) -> None:
    if torch.__version__ < (2, 8):  # type: ignore[operator]
        raise MTierUnsupportedError(
            f"{helper} needs PyTorch 2.8 or later, and this is {torch.__version__}. Upgrade it"
        )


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


def bytes_of(value: Any) -> int:
    """Of a tensor's own elements."""
    if not isinstance(value, torch.Tensor):
        return 0
    local: Any = value
    local = _torch.local_shard(local) if _layout.is_distributed(local) else local
    return int(local.numel() * local.element_size())


def is_foreign(storage: Storage) -> bool:
    """Whether the memory is another's, such as NumPy's or a file's, who may use it unseen."""
    return not storage.resizable()


def is_shared(storage: Storage) -> bool:
    """Whether other processes may map it."""
    return storage.device.type == "cpu" and bool(storage.is_shared())


def fix_address(storage: Storage) -> None:
    """The program has taken its address, and may use that at any time."""
    vars(storage)["mtier_fixed"] = True


def is_fixed(storage: Storage) -> bool:
    return "mtier_fixed" in vars(storage)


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


def is_set_to(tensor: torch.Tensor, storage: Storage, like: torch.Tensor) -> bool:
    """Whether it views that storage, in the way of `like`."""
    places = [(each.storage_offset(), each.shape, each.stride()) for each in (tensor, like)]
    return (
        _torch.storage_key(tensor.untyped_storage()) == _torch.storage_key(storage)
        and places[0] == places[1]
    )


def with_bits_of(like: torch.Tensor, tensor: T) -> T:
    """Those by which PyTorch puts off conjugating and negating."""
    _torch.set_conj(tensor, like.is_conj())
    _torch.set_neg(tensor, like.is_neg())
    return tensor


def holders(storage: Storage) -> int:
    """The tensors over it."""
    return _torch.storage_use_count(_torch.storage_key(storage)) - 1


def view(
    storage: Storage, dtype: torch.dtype, offset: int, shape: Sequence[int], strides: Sequence[int]
) -> torch.Tensor:
    tensor = torch.empty(0, dtype=dtype, device=storage.device)
    return tensor.set_(storage, offset, shape, strides)


def flat(storage: Storage, dtype: torch.dtype = torch.uint8) -> torch.Tensor:
    return view(storage, dtype, 0, (storage.nbytes() // _layout.item_size(dtype),), (1,))


def wrapped(tensor: Any) -> dict[str, Any] | None:
    """By attribute, what a subclass such as DTensor is made of; None if it is not such."""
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


class Weak:
    """Finds a storage again for as long as anything else keeps it."""

    __slots__ = ("_reference",)

    def __init__(self, storage: Storage) -> None:
        self._reference = StorageWeakRef(storage)  # type: ignore[no-untyped-call]

    def get(self) -> Storage | None:
        return _torch.storage_from_weak(self._reference.cdata)


def nothing_like(tensor: torch.Tensor) -> torch.Tensor:
    """What `tensor.data` can be set to, so that it has no memory."""
    with _torch.inference_mode(tensor.is_inference()):
        return torch.empty(0, dtype=tensor.dtype, device=tensor.device)
