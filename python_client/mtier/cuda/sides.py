"""What the probe has found of a GPU's L2 cache."""

from __future__ import annotations

import ctypes
import dataclasses

import torch

from mtier import _cuda, _kernel_abi
from mtier._client import interruptibly
from mtier.errors import MTierInvalidArgumentError, MTierUnsupportedError


@dataclasses.dataclass(frozen=True)
class SideInfo:
    """Where the probe is unclear, every SM counts as on side 0."""

    num_sms: int
    #: The SMs on each side, and on the smaller.
    side0: int
    side1: int
    min: int
    #: Within a 2 MiB page, the side changes with the parity of these bits of an address.
    hash: int
    #: Why only the plain kernel is used; None if the sides are known.
    unclear: str | None


def _describe(device: _cuda.DeviceRef | None) -> _kernel_abi.SidesInfo:
    _cuda.require_gpu()
    ordinal = _cuda.ordinal(_cuda.resolve("cuda" if device is None else device))
    if ordinal < 0:
        raise MTierInvalidArgumentError("the CPU has no L2 sides. Name a GPU")
    describe = _kernel_abi.library().mtier_describe_sides
    info = _kernel_abi.SidesInfo(ctypes.sizeof(_kernel_abi.SidesInfo))
    interruptibly(lambda: _kernel_abi.check(describe(ordinal, ctypes.byref(info))))
    return info


def side_aware(device: _cuda.DeviceRef | None = None) -> bool:
    """Whether the sides of a GPU, or of the current one, are known. `side_info` says why not."""
    try:
        return _describe(device).unclear is None
    except MTierUnsupportedError:
        return False


def side_info(device: _cuda.DeviceRef | None = None) -> SideInfo:
    """Of a GPU, by default the current one. The first call probes it."""
    info = _describe(device)
    side1 = sum(info.sm_sides)
    side0 = info.sm_count - side1
    unclear = None if info.unclear is None else info.unclear.decode()
    return SideInfo(info.sm_count, side0, side1, min(side0, side1), info.mask, unclear)


def side_index(device: _cuda.DeviceRef | None = None) -> torch.Tensor:
    """The side of each SM, 0 or 1, as a uint8 tensor on `device`: by default the current GPU.

    On the CPU, it describes the current GPU.
    """
    _cuda.require_gpu()
    where = _cuda.resolve("cuda" if device is None else device)
    info = _describe(None if where is _cuda.CPU else where)
    return torch.tensor(info.sm_sides[: info.sm_count], dtype=torch.uint8, device=where)
