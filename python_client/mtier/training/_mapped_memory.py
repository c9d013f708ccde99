"""Memory for tensors that are being saved. It maps a bank or a file, and so takes no RAM."""

from __future__ import annotations

import contextlib
import mmap
import os
import tempfile
from collections.abc import Callable
from typing import Any

import torch

from mtier import _cuda
from mtier.errors import MTierOutOfMemoryError
from mtier.remote import RemoteTensor
from mtier.training import _storage
from mtier.training._storage import Storage, View

# Our tagger of storages comes before PyTorch's own, which would name the CPU.
_TAG_PRIORITY = 9


def in_file(size: int, fill: Callable[[Storage], object]) -> Storage:
    """Memory in a file that has no name. Writing it afterwards takes memory, as usual."""
    folder = os.environ.get("TMPDIR") or "/var/tmp"  # /tmp is often RAM
    with contextlib.ExitStack() as closing:
        try:
            descriptor = closing.enter_context(tempfile.TemporaryFile(dir=folder)).fileno()
            os.posix_fallocate(descriptor, 0, size)  # or a full drive would be a SIGBUS
        except OSError as error:
            raise MTierOutOfMemoryError(
                f"cannot keep a tensor in {folder!r} while it is saved: {error.strerror}. Set "
                "TMPDIR to a folder with room for the checkpoint"
            ) from None
        from_file: Any = Storage.from_file
        fill(from_file(path := f"/proc/self/fd/{descriptor}", True, size))
        private: Storage = from_file(path, False, size)[:]  # a slice counts as no shared memory
        return private


def _read(remote: RemoteTensor, memory: Storage) -> None:
    remote.prefetch(View(remote.dtype, 0, remote.shape, remote.stride()).on(memory), reuse=True)


def equals(remote: RemoteTensor, memory: Storage) -> bool:
    # Not from malloc, whose heap would grow with each of a model's tensors.
    stored = torch.frombuffer(mmap.mmap(-1, remote.size, mmap.MAP_PRIVATE), dtype=torch.uint8)
    _read(remote, stored.untyped_storage())
    return torch.equal(stored, _storage.flat(memory))


def of(remote: RemoteTensor, device: torch.device) -> Storage:
    """Its bytes. `torch.save` records them as lying on `device`."""
    if remote.view_device == _cuda.CPU:
        mapped = remote.as_tensor().untyped_storage()
    else:
        mapped = in_file(remote.size, lambda file: _read(remote, file))
    vars(mapped)["mtier_device"] = str(device)
    return mapped


def is_mapping(memory: Storage | None) -> bool:
    """Whether `of` made it."""
    return hasattr(memory, "mtier_device")


torch.serialization.register_package(
    _TAG_PRIORITY, lambda storage: getattr(storage, "mtier_device", None), lambda *_: None
)
