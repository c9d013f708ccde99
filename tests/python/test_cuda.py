"""CUDA tensors and gpu banks."""

import functools

import pytest
import torch

import mtier
from mtier import _cuda, _torch
from mtier._library import native
from tests.harness import MIB
from tests.python import gpus
from tests.python.samples import DTYPES, LAYOUTS, needs_torch, random, same

pytestmark = pytest.mark.gpu

every_bank = pytest.mark.parametrize("bank", ["ram", "hbm", "ipc", "ssd", "dpu"])


@every_bank
def test_record_stream_does_no_harm_in_any_bank(gpu, bank):
    host = random(1000)
    remote = mtier.offload(host, bank)
    remote.record_stream(gpu.stream())
    assert same(remote.prefetch(), host)


@every_bank
def test_every_dtype_and_layout_comes_back_to_its_gpu(gpu, bank):
    for dtype in (d for d in DTYPES if "float4" not in str(d) and "bits" not in str(d)):
        host = random(4, 6, 8, 10, dtype=dtype if dtype is not torch.bool else torch.uint8)
        host = host > 127 if dtype is torch.bool else host
        tensor = gpu.put(host)
        for name, arrange in LAYOUTS.items():
            remote = mtier.offload(arrange(tensor), bank)
            back = remote.prefetch()
            assert remote.device == back.device == gpu.device
            assert same(back, arrange(host)), (dtype, name)
            assert back.stride() == arrange(host).clone().stride() or name == "empty"
    assert mtier.memory_allocated() == 0


@every_bank
def test_data_crosses_between_cpu_and_gpu(gpu, bank):
    host = random(5 * MIB + 1)
    assert same(mtier.offload(host, bank, non_blocking=True).prefetch(device="cuda"), host)
    back = mtier.offload(gpu.put(host), bank, non_blocking=True).prefetch(device="cpu")
    assert back.is_cpu
    assert same(back, host)


@every_bank
def test_batch_of_both_devices(gpu, bank):
    hosts = [random(100 + i) for i in range(40)]
    tensors = [gpu.put(host) if i % 3 else host for i, host in enumerate(hosts)]
    backs = mtier.prefetch_many(mtier.offload_many(tensors, bank, non_blocking=True))
    assert [back.device for back in backs] == [tensor.device for tensor in tensors]
    assert all(map(same, backs, hosts))


@every_bank
def test_narrowing_and_other_destination_layouts(gpu, bank):
    host = torch.randn(16, 24)
    remote = mtier.offload(gpu.put(host), bank, dtype=torch.bfloat16)
    assert same(remote.prefetch(reuse=True), host.bfloat16().float())
    target = gpu.put(torch.zeros(24, 16)).t()
    assert remote.prefetch(target, non_blocking=True).wait() is target
    assert same(target, host.bfloat16().float())


def test_conjugate_is_resolved(gpu):
    host = torch.randn(7, dtype=torch.complex64)
    assert same(mtier.offload(gpu.put(host).conj()).prefetch(), host.conj())


@every_bank
def test_parts_of_a_transposed_tensor(gpu, bank):
    host = random(6, 8).t()
    remote = mtier.offload(gpu.put(host), bank)
    host[2:5] = new = random(3, 6)
    remote[2:5].copy_from(gpu.put(new), non_blocking=True)
    assert same(remote[3].prefetch(), host[3])
    assert same(remote.prefetch(), host)


@pytest.mark.parametrize("bank", ["hbm", "ipc"])
def test_view_of_a_gpu_bank_is_a_cuda_tensor(gpu, bank):
    remote = mtier.offload(gpu.put(torch.zeros(4, 8, dtype=torch.bfloat16)), bank)
    view = remote[1:3].as_tensor()
    assert (view.device, view.data_ptr()) == (gpu.device, remote.remote_addr + 16)
    view.fill_(3)
    assert remote.prefetch(device="cpu").sum(dim=1).tolist() == [0, 24, 24, 0]
    assert mtier.memory_allocated() == 64
    del view
    assert mtier.memory_allocated() == 0


def test_default_bank_is_host_memory_and_a_gpu_bank_overflows_to_it(gpu):
    host = random(MIB)
    tensor = gpu.put(host)
    assert mtier.offload(tensor).bank_id == 0
    remotes = [mtier.offload(tensor, "tiny") for _ in range(3)]
    assert [remote.bank_id for remote in remotes] == [3, 3, 0]
    assert all(same(back, host) for back in mtier.prefetch_many(remotes))


def test_allocate_restores_to_the_device_named(gpu):
    remote = mtier.allocate((2, 3), bank_id="hbm", device="cuda")
    assert remote.copy_from(torch.ones(2, 3)).prefetch().device == gpu.device
    with pytest.raises(mtier.MTierInvalidArgumentError, match="one or the other"):
        mtier.allocate(1).prefetch(torch.empty(1), device="cuda")


def test_new_thread_of_another_rank_does_not_touch_gpu_0(monkeypatch):
    monkeypatch.setattr(_cuda, "in_use", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(_torch, "has_context", lambda gpu: gpu == 2)
    assert _cuda.device_in_use() == torch.device("cuda", 2)
    native.use_gpus(4, _torch.has_context, lambda gpu: 100 + gpu)
    try:
        assert native.current_streams() == [(102, 2)]
    finally:
        monkeypatch.undo()
        native.use_gpus(torch.cuda.device_count(), _torch.has_context, _torch.current_raw_stream)


@needs_torch("2.5")
def test_a_torch_stream_is_taken_wherever_a_stream_is(gpu):
    host, stream = random(100), torch.Stream("cuda")
    remote = mtier.offload(gpu.put(host), "hbm", stream=stream)
    remote.record_stream(stream)
    remote.copy_from(gpu.put(host), stream=stream)
    assert same(remote.prefetch(reuse=True, stream=stream), host)
    assert same(*mtier.prefetch_many([remote], stream=stream), host)
    with pytest.raises(mtier.MTierInvalidArgumentError, match="Give a torch"):
        mtier.offload(host, stream=torch.Stream("cpu"))


@pytest.mark.parametrize("bank", ["ram", "hbm"])
def test_pytorch_waits_for_dropped_sources_instead_of_running_out(gpu, bank):
    with gpus.room_for(48 * MIB):
        remotes = [
            mtier.offload(torch.full((5 * MIB,), n, dtype=torch.int32, device="cuda"), bank, True)
            for n in range(8)
        ]
    assert [remote.prefetch(device="cpu").unique().item() for remote in remotes] == list(range(8))


@pytest.mark.skipif(not gpus.FAKE, reason="only the fake driver counts its calls")
@pytest.mark.parametrize("bank", ["ram", "hbm"])
def test_a_warm_transfer_takes_twelve_driver_calls_at_most(gpu, bank):
    def calls_but_polls():
        calls = gpus.fake_driver.fake_cuda_calls
        return calls(None) - calls(b"cuEventQuery") - calls(b"cuThreadExchangeStreamCaptureMode")

    # How often a transfer is looked at depends on the machine's load. A look takes three calls.
    tensor = gpu.put(random(MIB))
    remote = mtier.offload(tensor, bank)
    for transfer in (remote.copy_from, functools.partial(remote.prefetch, reuse=True)):
        transfer(tensor)
        before = calls_but_polls()
        transfer(tensor)
        assert calls_but_polls() - before + 3 <= 12
