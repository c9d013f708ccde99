"""Banks as PyTorch's allocator. PyTorch cannot run on the fake, so there tests play its part."""

import contextlib
import ctypes
import gc
import json
import subprocess
import types
from ctypes import c_int, c_size_t, c_void_p

import pytest
import torch

import mtier
from examples import embedding_in_bank
from tests.harness import MIB, MTIERCTL, run_python
from tests.python import gpus
from tests.python.samples import needs_torch, random, same

pytestmark = pytest.mark.gpu

with_pools = needs_torch("2.8")
on_real_gpu = pytest.mark.skipif(gpus.FAKE, reason="PyTorch's own allocator needs a real GPU")


@pytest.fixture
def socket(gpu, tmp_path):
    return tmp_path / "d0.sock"


@pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of PyTorch")
@pytest.mark.parametrize("bank", ["ram", "hbm"])
def test_bytes_show_in_memory_and_mtierctl(socket, bank):
    allocator = mtier.cuda.allocator(bank)
    assert isinstance(allocator, torch.cuda.memory.CUDAPluggableAllocator)
    assert allocator is mtier.cuda.allocator(bank)
    functions = allocator._functions
    allocate = ctypes.CFUNCTYPE(c_void_p, c_size_t, c_int, c_void_p)(functions.allocate)
    release = ctypes.CFUNCTYPE(None, c_void_p, c_size_t, c_int, c_void_p)(functions.release)
    pointer = allocate(3 * MIB, 0, None)
    assert mtier.memory.active_memory(bank) == 3 * MIB
    [client] = json.loads(
        subprocess.check_output([MTIERCTL, "--socket", socket, "clients", "--json"])
    )
    assert client["active_bytes"] == 3 * MIB
    release(pointer, 3 * MIB, 0, None)
    assert mtier.memory.active_memory() == 0


@with_pools
def test_bank_must_exist_and_have_addresses(gpu):
    for make in (mtier.cuda.mem_pool, mtier.cuda.allocator):
        with pytest.raises(mtier.MTierUnsupportedError, match="Choose a host or gpu bank"):
            make("ssd")
        with pytest.raises(mtier.MTierNotFoundError, match="nowhere"):
            make("nowhere")


def test_a_pytorch_that_frees_a_pool_wrongly_is_refused(gpu, monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.7.1+cu128"))
    with pytest.raises(mtier.MTierUnsupportedError, match=r"needs PyTorch 2\.8"):
        mtier.cuda.mem_pool("hbm")


@with_pools
def test_example(gpu, monkeypatch, capsys):
    if gpus.FAKE:  # only the script's own steps: its embedding is an ordinary CPU tensor
        monkeypatch.setattr(torch.cuda, "MemPool", lambda inner: types.SimpleNamespace(inner=inner))
        monkeypatch.setattr(torch.cuda, "use_mem_pool", contextlib.nullcontext)
    embedding_in_bank.main("cpu" if gpus.FAKE else "cuda")
    printed = capsys.readouterr().out
    assert "losses equal" in printed
    assert ("takes 0 MiB" in printed) == gpus.FAKE


@with_pools
@on_real_gpu
@pytest.mark.parametrize("bank", ["ram", "hbm"])
def test_tensors_of_a_pool_live_in_the_bank_until_both_have_gone(gpu, bank):
    pool, host = mtier.cuda.mem_pool(bank), random(5 * MIB + 1)
    with torch.cuda.use_mem_pool(pool):
        tensor, other = host.cuda(), torch.empty_like(host, device="cuda")
        with pytest.raises(torch.cuda.OutOfMemoryError):
            torch.empty(1 << 30, device="cuda")
    assert mtier.memory.active_memory(bank) >= 40 * MIB
    torch.ops.mtier.memcpy(other, tensor)
    assert same(other, host)
    assert same(mtier.offload(other, "ssd").prefetch(), host)
    del tensor, other, pool
    gc.collect()
    torch.cuda.empty_cache()
    assert mtier.memory.active_memory(bank) == 0


@on_real_gpu
def test_allocator_serves_a_whole_process(socket):
    program = """
import pytest, torch, mtier
torch.cuda.memory.change_current_allocator(mtier.cuda.allocator("hbm"))
ones = torch.ones(1 << 20, device="cuda")
assert sum((ones * i).sum() for i in range(500)).item() == pytest.approx(124750 << 20, rel=1e-3)
assert mtier.memory.active_memory("hbm") >= 4 << 20
with pytest.raises(RuntimeError, match="cannot lease"):
    torch.empty(1 << 30, device="cuda")
"""
    result = run_python(program, MTIER_SOCKET=str(socket))
    assert result.returncode == 0, result.stderr.decode()
