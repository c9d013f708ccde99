"""What stands for a tensor that autograd has saved."""

from __future__ import annotations

import torch

from mtier import _layout
from mtier._dtypes import StoredDtype, scaled_fp8
from mtier.bank_info import BankRef
from mtier.errors import MTierError
from mtier.remote import RemoteTensor
from mtier.tensors import offload_many
from mtier.training import _storage
from mtier.training._fence import DeviceFence
from mtier.training._stash import Stash
from mtier.training._storage import Storage
from mtier.training.stats import TransferStats


class Activation(Stash):
    """One storage, for all the saved tensors over it. It lives for as long as they do."""

    def __init__(self, index: int, tensor: torch.Tensor, storage: Storage, stats: TransferStats):
        super().__init__(tensor.device, stats)
        #: In the order of the forward pass.
        self.index = index
        self.size = storage.nbytes()
        self.on_cpu = tensor.is_cpu
        #: Whether it is the result of an operation, and so no weight, buffer or input.
        self.computed = False
        #: Its saved tensors, and how many of them this backward pass has used.
        self.savers = self.uses = 0
        #: Until it has been sent, and again while the original is in use.
        self._storage: Storage | None = storage
        self._original: _storage.Weak | None = None
        self._fence: DeviceFence | None = None
        self._exact = True
        #: Whether one of its saved tensors has every byte, so that none is stale padding.
        self._filled = False
        self._dtype = tensor.dtype

    def add_saver(self, tensor: torch.Tensor, *, computed: bool) -> None:
        self.savers += 1
        self.computed |= computed
        if tensor.numel() * tensor.element_size() == self.size:
            self._filled |= not _layout.overlaps_itself(tensor)
        if tensor.dtype is not self._dtype or self.size % _layout.item_size(self._dtype):
            self._dtype = torch.uint8

    def is_held(self) -> bool:
        """Whether the program has the storage. Then sending it frees nothing, and may race."""
        assert self._storage is not None
        return _storage.holders(self._storage) > 0

    def send(
        self, bank: BankRef, dtype: StoredDtype | None, fence: DeviceFence | None, *, hold: bool
    ) -> RemoteTensor | None:
        """Its memory is freed when the transfer has succeeded. None if it must stay."""
        storage = self._storage
        if storage is None or storage.nbytes() != self.size:  # it has been resized
            return None
        if dtype is scaled_fp8 and not self._filled:  # padding would set its neighbours' scale
            dtype = None
        self._fence = fence
        stream = fence.stream if fence else None
        flat = _storage.flat(storage, self._dtype)
        [remote] = offload_many([flat], bank, True, stream, dtype=dtype, hold=hold)
        self._exact = remote.stored_dtype is remote.dtype
        self._original = _storage.Weak(storage)
        self.remote, self._storage = remote, None
        self._stats.offloaded_bytes += remote.size
        return remote

    def start_loading(self) -> None:
        # A narrowed one is read, or the gradients would depend on timing; unless that would hang.
        if self._storage is None and self._load is None and (self._exact or self._is_held_up()):
            self._storage = self._find_original()
        if self._storage is None:
            super().start_loading()

    def get(self) -> Storage:
        try:
            self.start_loading()
            return super().get() if self._storage is None else self._storage
        except MTierError:
            if (original := self._find_original()) is None:
                raise
            return original

    def drop(self) -> None:
        super().drop()
        if self.remote is not None:
            self._storage = None

    def _is_held_up(self) -> bool:
        return self._fence is not None and not self._fence.wait()

    def _find_original(self) -> Storage | None:
        return None if self._original is None else self._original.get()
