"""What the probe has found of a GPU's L2 cache."""

from __future__ import annotations

import dataclasses

import torch

from mtier import _cuda
from mtier._library import native
from mtier.cuda import kernels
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


def _describe(device: _cuda.DeviceRef | None) -> tuple[list[int], int, str | None]:
    _cuda.require_gpu()
    ordinal = _cuda.ordinal(_cuda.resolve("cuda" if device is None else device))
    if ordinal < 0:
        raise MTierInvalidArgumentError("the CPU has no L2 sides. Name a GPU")
    kernels.load_library()
    return native.describe_sides(ordinal)


def side_aware(device: _cuda.DeviceRef | None = None) -> bool:
    """Whether the sides of a GPU, or of the current one, are known. `side_info` says why not."""
    try:
        return side_info(device).unclear is None
    except MTierUnsupportedError:
        return False


def side_info(device: _cuda.DeviceRef | None = None) -> SideInfo:
    """Of a GPU, by default the current one. The first call probes it."""
    sides, mask, unclear = _describe(device)
    side0, side1 = sides.count(0), sides.count(1)
    return SideInfo(len(sides), side0, side1, min(side0, side1), mask, unclear)


def side_index(device: _cuda.DeviceRef | None = None) -> torch.Tensor:
    """The side of each SM, 0 or 1, as a uint8 tensor on `device`: by default the current GPU.

    On the CPU, it describes the current GPU.
    """
    _cuda.require_gpu()
    where = _cuda.resolve("cuda" if device is None else device)
    sides, _, _ = _describe(None if where is _cuda.CPU else where)
    return torch.tensor(sides, dtype=torch.uint8, device=where)
