"""Tensors of every type and layout, and a comparison that tells NaNs apart."""

import math

import pytest
import torch

from mtier import _layout

_NAMES = """
    bool uint8 int8 int16 int32 int64 uint16 uint32 uint64 float16 bfloat16 float32 float64
    complex64 complex128 float8_e4m3fn float8_e5m2 float8_e8m0fnu float4_e2m1fn_x2 bits8
"""


def needs_torch(version):
    return pytest.mark.skipif(torch.__version__ < version, reason=f"needs PyTorch {version}")


def present(names):
    """Those of the named dtypes that this PyTorch has."""
    return [getattr(torch, name) for name in names.split() if hasattr(torch, name)]


DTYPES = present(_NAMES)


def random(*shape, dtype=torch.float32):
    """Random bits, so NaNs with payloads and denormals too."""
    bits = torch.randint(0, 256, (math.prod(shape) * _layout.item_size(dtype),), dtype=torch.uint8)
    return bits.view(dtype).view(shape)


#: Each makes a view of a tensor of shape (4, 6, 8, 10).
LAYOUTS = {
    "contiguous": lambda t: t,
    "transposed": lambda t: t.view(24, 80).t(),
    "channels_last": lambda t: t.permute(0, 3, 1, 2),
    "one_channel_last": lambda t: t.view(4, 48, 10, 1).permute(0, 3, 1, 2),
    "offset": lambda t: t[1:3],
    "padded_rows": lambda t: t[..., :7],
    "permuted_with_gaps": lambda t: t[:, ::2, :, 1:].permute(2, 0, 3, 1),
    "broadcast": lambda t: t[0, :, :1].expand(3, 6, 5, 10),
    "windows": lambda t: t.as_strided((5, 4), (2, 1)),
    "scalar": lambda t: t[1, 2, 3, 4],
    "empty": lambda t: t[:, :0],
}


def bits(tensor):
    tensor = tensor.cpu().detach().resolve_conj().resolve_neg()
    if _layout.item_size(tensor.dtype) == 16:
        return torch.view_as_real(tensor).view(torch.int64)
    integer = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    return tensor.view(integer[_layout.item_size(tensor.dtype)])


def same(one, other):
    return one.dtype == other.dtype and torch.equal(bits(one), bits(other))
