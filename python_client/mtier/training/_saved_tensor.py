"""What autograd keeps, under saved-tensor hooks, in place of a tensor."""

from __future__ import annotations

from collections.abc import Callable

import torch

from mtier import _layout, _torch
from mtier.training import _saved_objects, _storage
from mtier.training._saved_objects import SavedObject
from mtier.training._storage import Storage, View


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if (viewed := _torch.base(tensor)) is None else viewed


def is_weight(tensor: torch.Tensor) -> bool:
    return issubclass(type(base_of(tensor)), torch.nn.Parameter)


def movable_storage(tensor: torch.Tensor) -> Storage | None:
    """Its storage, unless it is a weight's, or is not PyTorch's own plain memory."""
    if type(tensor) not in _layout.PLAIN_TYPES or is_weight(tensor):
        return None
    storage = _storage.of(tensor)
    return None if storage is None or _storage.is_foreign(storage) else storage


def without_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor that shares its version counter, and has no memory."""
    empty = tensor.detach()
    _torch.set_data(empty, _storage.nothing_like(tensor))
    return empty


class SavedTensor:
    __slots__ = ("__weakref__", "before_use", "moved", "original", "tensor", "version")

    def __init__(self, tensor: torch.Tensor) -> None:
        self.version = _torch.version(tensor)
        self.original: SavedObject | torch.Tensor
        if tensor.is_leaf:
            self.tensor = self.original = tensor
        else:  # a result that held itself would keep its graph alive for ever
            self.tensor, self.original = tensor.detach(), SavedObject(tensor)
        #: Where its elements lie in their storage, the size of that, and what gives it.
        self.moved: tuple[View, int, Callable[[], Storage]] | None = None
        self.before_use: Callable[[SavedTensor], object] | None = None

    def stands_for(self, tensor: torch.Tensor) -> bool:
        """False while it holds the tensor itself."""
        return isinstance(self.original, SavedObject) and self.original.is_of(tensor)

    def let_go(self, load: Callable[[], Storage]) -> None:
        """From now on it holds no memory, and `load` gives its storage."""
        tensor = self.tensor
        self.moved = View.of(tensor), tensor.untyped_storage().nbytes(), load
        if self.original is tensor:
            self.original = SavedObject(tensor)
        self.tensor = without_bytes(tensor)


def unpack(saved: SavedTensor) -> torch.Tensor:
    _saved_objects.offer(saved.original)
    if (now := _torch.version(tensor := saved.tensor)) != saved.version:
        # Hooks switch PyTorch's own check off. Programs look for its words.
        moved = saved.moved
        shape = moved[0].shape if moved else "no shape" if tensor.is_nested else tensor.shape
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace "
            f"operation: a tensor of {tensor.dtype} and {shape} is at version {now}; expected "
            f"version {saved.version} instead. To find the operation, run once with "
            "torch.autograd.set_detect_anomaly(True) and without mtier"
        )
    if saved.before_use is not None:
        saved.before_use(saved)
    if saved.moved is None:
        return tensor
    view, size, load = saved.moved
    if (storage := load()).nbytes() < size:
        raise RuntimeError("the storage of a tensor saved for backward has been shrunk")
    restored = tensor.detach()  # with the version counter, so a change in backward is noticed too
    _torch.set_data(restored, view.on(storage))
    return restored
