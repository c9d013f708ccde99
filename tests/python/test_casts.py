"""Casting while offloading and prefetching, on the CPU and on a GPU."""

import copy
import itertools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import mtier
from tests.python.samples import LAYOUTS, bits, present, random, same

WIDE = [torch.float64, torch.float32, torch.bfloat16, torch.float16]
BYTES = present("float8_e4m3fn float8_e5m2")
PAIRS = [
    pytest.param(own, stored, id=f"{own}-{stored}".replace("torch.", ""))
    for own, stored in itertools.product(WIDE, WIDE + BYTES)
    if torch.finfo(stored).bits < torch.finfo(own).bits
]


def hard_values(dtype):
    """Every pattern of the top 16 bits, followed by bits at and beside each tie."""
    top = torch.arange(-(1 << 15), 1 << 15)
    if torch.finfo(dtype).bits == 16:
        return top.to(torch.int16).view(dtype)
    low = torch.tensor([0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    floats = ((top << 16)[:, None] | low).flatten().to(torch.int32).view(torch.float32)
    if dtype is torch.float32:
        return floats
    doubles = floats.double().view(torch.int64)
    nudged = (doubles[:, None] + torch.tensor([0, 1, 1 << 28, -1])).flatten()
    return torch.cat([nudged.view(dtype), random(4096, dtype=dtype)])


def same_numbers(one, other):
    """Bit for bit, but for which NaN a NaN is: PyTorch's own depends on layout and device."""
    nan = other.cpu().float().isnan()
    return torch.equal(one.cpu().float().isnan(), nan) and torch.equal(
        bits(one)[~nan], bits(other)[~nan]
    )


@pytest.mark.parametrize(("own", "stored"), PAIRS)
def test_cpu_cast_equals_pytorchs(daemon, own, stored):
    values = hard_values(own)
    remote = mtier.offload(values, dtype=stored)
    assert same_numbers(remote.as_tensor(), values.to(stored))
    assert same_numbers(remote.prefetch(), values.to(stored).to(own))


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16, *BYTES])
def test_even_nans_are_those_of_a_contiguous_float32_cast(daemon, stored):
    values = hard_values(torch.float32)
    if stored is torch.bfloat16 and bits(values.to(stored))[-1] != -1:
        pytest.skip("this PyTorch or CPU has no vectorised cast to bfloat16")
    remote = mtier.offload(values, dtype=stored)
    assert same(remote.as_tensor(), values.to(stored))
    assert same(remote.prefetch(), values.to(stored).float())


@pytest.mark.gpu
@pytest.mark.parametrize(("own", "stored"), PAIRS)
def test_gpu_cast_equals_pytorchs(gpu, own, stored):
    values = hard_values(own)
    remote = mtier.offload(gpu.put(values), dtype=stored)
    assert same_numbers(remote.as_tensor(), values.to(stored))
    assert same_numbers(remote.prefetch(reuse=True), values.to(stored).to(own))
    assert same_numbers(remote.as_tensor(), values.cuda().to(stored))


class Allocations(TorchDispatchMode):
    largest = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs)
        if "empty" in str(function) or "copy" in str(function):
            self.largest = max(self.largest, result.numel())
        return result


@pytest.mark.parametrize("dtype", [torch.bfloat16, mtier.scaled_fp8])
@pytest.mark.parametrize("non_blocking", [False, True])
def test_cast_needs_no_temporary(any_bank, dtype, non_blocking):
    tensor = torch.randint(-8, 8, (1500, 1001)).float().t()
    target = torch.empty_like(tensor)
    with Allocations() as made:
        remote = mtier.offload(tensor, non_blocking=non_blocking, dtype=dtype)
        remote.prefetch(target, non_blocking=True).wait()
    assert made.largest <= 1
    assert same(target, tensor)


@pytest.mark.gpu
@pytest.mark.parametrize("bank", ["ram", "hbm", "ssd", "dpu"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, mtier.scaled_fp8])
def test_gpu_cast_needs_no_temporary(gpu, bank, dtype, monkeypatch):
    host = torch.randint(-8, 8, (500, 1001)).float().t()
    tensor, target = gpu.put(host), gpu.put(torch.zeros_like(host))
    with monkeypatch.context() as patched:
        patched.setattr(torch, "empty_strided", None)
        mtier.offload(tensor, bank, dtype=dtype).prefetch(target)
    assert same(target, host)


@pytest.mark.parametrize("dtype", [torch.float16, mtier.scaled_fp8])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_can_be_cast(daemon, dtype, layout):
    tensor = LAYOUTS[layout](torch.randint(-8, 8, (4, 6, 8, 10)).float())
    remote = mtier.offload(tensor, dtype=dtype)
    assert same(remote.prefetch(reuse=True), tensor)
    assert same(remote.prefetch(torch.empty(*tensor.shape, 2)[..., 0]), tensor)


def test_batch_of_several_types_and_odd_tensors(any_bank):
    unaligned = torch.frombuffer(bytearray(41), dtype=torch.float32, offset=1).fill_(1.001)
    tensors = [torch.randn(300).to(own) for own in WIDE]
    tensors += [torch.arange(9), unaligned, torch._neg_view(torch.randn(5))]
    backs = mtier.prefetch_many(mtier.offload_many(tensors, dtype=torch.float16))
    for back, tensor in zip(backs, tensors):
        narrows = tensor.dtype in (torch.float64, torch.float32)
        assert same(back, tensor.half().to(tensor.dtype) if narrows else tensor)


def test_parts_are_cast_too(any_bank):
    for tensor in (torch.randn(6, 50), torch.randn(50, 6).t()):
        remote = mtier.offload(tensor, dtype=torch.bfloat16)
        tensor[2:4] = new = torch.randn(2, 50)
        remote[2:4].copy_from(new)
        assert same(remote[1:5:2].prefetch(), tensor[1:5:2].bfloat16().float())
        assert same(remote[3].prefetch(), tensor[3].bfloat16().float())


@pytest.mark.skipif(not hasattr(torch, "float8_e5m2fnuz"), reason="needs PyTorch 2.2")
def test_type_that_only_pytorch_knows_is_cast_by_it(daemon):
    tensor, dtype = torch.randn(100), torch.float8_e5m2fnuz
    assert same(mtier.offload(tensor, dtype=dtype).prefetch(), tensor.to(dtype).float())


def assert_within_bound(back, values):
    """The bound in the manual."""
    back, values = back.cpu().double(), values.float().double()
    finite = values.isfinite()
    assert same_numbers(back[~finite], values[~finite])
    magnitudes = torch.where(finite, values.abs(), 0)
    largest = magnitudes.view(-1, 16).amax(1).repeat_interleave(16)
    bound = torch.maximum(magnitudes / 16, largest / 2**17).clamp(min=2**-136)
    assert ((back - values).abs() <= bound)[finite].all()
    assert torch.equal(back.signbit()[finite], values.signbit()[finite])


def scaling_cases(dtype):
    values = hard_values(dtype)
    spread = torch.randn(1 << 16) * 2 ** (torch.rand(1 << 16) * 24 - 12)
    masks = -(2 ** (torch.rand(1 << 12, 1) * 24 + 6)) / torch.randint(1, 5, (1 << 12, 16))
    masked = torch.where(torch.rand(1 << 16) < 0.3, masks.flatten(), spread / 16)
    shuffled = values[torch.randperm(len(values))]
    return torch.cat([values, shuffled, spread.to(dtype), masked.to(dtype)])


@pytest.mark.parametrize("dtype", WIDE)
def test_scaled_fp8_keeps_its_error_bound(daemon, dtype):
    values = scaling_cases(dtype)
    back = mtier.offload(values, dtype=mtier.scaled_fp8).prefetch()
    assert back.dtype is dtype
    assert_within_bound(back, values)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", WIDE)
def test_scaled_fp8_on_a_gpu_equals_the_cpus(gpu, dtype):
    values = scaling_cases(dtype)[1:]
    back = mtier.offload(gpu.put(values), dtype=mtier.scaled_fp8).prefetch()
    assert same_numbers(back, mtier.offload(values, dtype=mtier.scaled_fp8).prefetch())


@pytest.mark.parametrize("dtype", WIDE[1:])
def test_scaled_fp8_keeps_what_is_beside_a_mask(device, dtype):
    least = torch.finfo(dtype).min
    scores = torch.randn(64, 80) * 2 ** torch.linspace(-8, 4, 64)[:, None]
    for mask in (-1e4, -65504, -1e9, -(2**32), least / 2, least):
        # A causal mask and one for padding add up.
        times = torch.randint(3, scores.shape).index_fill_(1, torch.tensor(0), 0)
        masked = (scores + max(mask, least) * times).to(dtype)
        for values in (masked, masked.log_softmax(1)):
            remote = mtier.offload(values.to(device), dtype=mtier.scaled_fp8)
            back = remote.prefetch().cpu()
            assert_within_bound(back.flatten(), values.flatten())
            assert torch.allclose(back.double(), values.double(), rtol=1 / 16, atol=2**-9), mask


def test_scaled_fp8_is_stored_whole(daemon):
    remote = mtier.offload(torch.ones(10, 100), dtype=mtier.scaled_fp8)
    assert remote.size == mtier.memory_allocated() == 1000 + 5 * 16
    assert "stored_as=mtier.scaled_fp8" in repr(remote)
    for use in (remote.as_tensor, lambda: remote[0]):
        with pytest.raises(mtier.MTierInvalidArgumentError, match="no parts or views"):
            use()
    assert same(
        remote.copy_from(torch.full((10, 100), 3e20)).prefetch(), torch.full((10, 100), 2.0**68)
    )
    assert mtier.offload(torch.arange(4), dtype=mtier.scaled_fp8).size == 32
    assert copy.deepcopy(mtier.scaled_fp8) is mtier.scaled_fp8
