"""Copies that could race. Each test holds a stream at a gate, and looks at the bytes afterwards."""

import _thread
import signal
import threading

import pytest
import torch

import mtier
from mtier import _cuda
from tests.harness import MIB
from tests.python import gpus

pytestmark = pytest.mark.gpu

SIZE = MIB // 4


@pytest.fixture(params=["ram", "hbm", "ssd"])
def bank(gpu, request):
    # Mapping and pinning may wait for the whole GPU, so they are done before any stream is held.
    mtier.reserve(32 * MIB, request.param, gpu.device)
    return request.param


def filled(gpu, value, size=SIZE):
    return gpu.put(torch.full((size,), float(value)))


def values(tensor):
    return set(tensor.cpu().unique().tolist())


@pytest.fixture
def open_when_waited_for(monkeypatch):
    """Opens a gate only once mtier has begun to wait, which shows that it does."""

    return lambda gate: gpus.before_waits(monkeypatch, lambda _: gate.open())


def test_the_source_of_a_blocking_offload_may_be_written_at_once(gpu, bank):
    tensor = filled(gpu, 1)
    remote = mtier.offload(tensor, bank)
    tensor.fill_(2)
    assert values(remote.prefetch()) == {1}


def fetch_after_overwriting_a_part(remote, gpu):
    remote[:1].copy_from(torch.full((1,), 2.0))
    return remote.prefetch()


WAYS_BACK = {
    "gpu": lambda r, gpu: r.prefetch(),
    "cpu": lambda r, gpu: r.prefetch(device="cpu"),
    "cpu_destination": lambda r, gpu: r.prefetch(torch.empty(SIZE)),
    "non_blocking": lambda r, gpu: r.prefetch(non_blocking=True).wait(),
    "cpu_non_blocking": lambda r, gpu: r.prefetch(device="cpu", non_blocking=True).wait(),
    "many": lambda r, gpu: mtier.prefetch_many([r])[0],
    "part": lambda r, gpu: r[5:9].prefetch(),
    "small_cpu_part": lambda r, gpu: r[5:9].prefetch(device="cpu"),
    "view": lambda r, gpu: r.as_tensor(),
    "overwritten": fetch_after_overwriting_a_part,
}


@pytest.mark.parametrize("way", [*WAYS_BACK, "view_after_a_write_to_a_part"])
def test_no_way_back_gives_stale_bytes(gpu, bank, way, open_when_waited_for):
    to_part = way not in WAYS_BACK
    if way.startswith("view"):
        way = "cpu" if bank == "ssd" else "view"  # it has no views
    remote = mtier.offload(filled(gpu, 0), bank)
    tensor, producer = filled(gpu, 1), gpu.stream()
    gate = gpu.hold(producer)
    with torch.cuda.stream(producer):
        if to_part:
            remote[:].copy_from(tensor.fill_(2), non_blocking=True)
        else:
            remote.free()
            remote = mtier.offload(tensor.fill_(2), bank, non_blocking=True)
    assert not remote.is_ready()
    assert not remote[0].is_ready()
    open_when_waited_for(gate)
    assert values(WAYS_BACK[way](remote, gpu)) == {2}


@pytest.mark.parametrize("compacted", [False, True])
def test_offload_follows_the_stream_that_is_named(gpu, bank, compacted):
    tensor, stream = filled(gpu, 1), gpu.stream()
    gate = gpu.hold(stream)
    with torch.cuda.stream(stream):
        tensor.fill_(2)
    remote = mtier.offload(tensor[::2] if compacted else tensor, bank, True, stream)
    gate.open()
    assert values(remote.prefetch(device="cpu")) == {2}


@pytest.mark.parametrize("compacted", [False, True])
def test_source_may_be_dropped_and_allocated_over_at_once(gpu, bank, compacted):
    tensor, stream = filled(gpu, 1), gpu.stream()
    gate = gpu.hold(stream)
    remote = mtier.offload(tensor[::2] if compacted else tensor, bank, True, stream)
    del tensor
    usurper = filled(gpu, 9)
    gate.open()
    assert values(remote.prefetch()) == {1}
    assert values(usurper) == {9}


def test_block_freed_under_a_held_prefetch_is_not_given_to_the_next(gpu, bank):
    remote = mtier.offload(filled(gpu, 1), bank)
    target, other, held = filled(gpu, 0), filled(gpu, 2), gpu.stream()
    gate = gpu.hold(held)
    remote.prefetch(target, reuse=True, non_blocking=True, stream=held)
    remote.free()
    second = mtier.offload(other, bank)
    gate.open()
    assert values(remote.wait()) == {1}
    assert values(second.prefetch()) == {2}


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_prefetch_does_not_write_memory_that_queued_kernels_still_use(gpu, bank, dtype):
    remote = mtier.offload(filled(gpu, 1), bank, dtype=dtype)
    scratch = filled(gpu, 0)
    gate = gpu.hold()
    scratch.fill_(9)
    del scratch
    remote.prefetch(non_blocking=True)
    gate.open()
    assert values(remote.wait()) == {1}


def test_prefetch_on_another_stream_passes_a_held_current_one(gpu, bank):
    remote = mtier.offload(filled(gpu, 1), bank)
    scratch, side = filled(gpu, 0), gpu.stream()
    gate = gpu.hold()
    scratch.fill_(9)
    del scratch
    back = remote.prefetch(stream=side)
    gate.open()
    assert values(back) == {1}


def test_result_from_another_stream_is_safe_to_use_and_drop_on_the_current_one(gpu, bank):
    first, second = (mtier.offload(filled(gpu, value), bank) for value in (1, 2))
    result, side = filled(gpu, 0), gpu.stream()
    back = first.prefetch(stream=side)
    gate = gpu.hold()
    result.copy_(back)
    del back
    later = second.prefetch(stream=side)
    gate.open()
    assert (values(result), values(later)) == ({1}, {2})


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_abandoned_prefetch_does_not_land_in_a_later_tensor(gpu, bank, dtype):
    remote, held = mtier.offload(filled(gpu, 1), bank, dtype=dtype), gpu.stream()
    target = filled(gpu, 0)
    gate = gpu.hold(held)
    remote.prefetch(target, non_blocking=True, stream=held)
    pending = remote._pending[-1]
    del remote, target
    later = filled(gpu, 9)
    gate.open()
    pending.wait()
    assert values(later) == {9}


def test_cast_follows_the_kernels_before_it_and_keeps_its_source(gpu, bank):
    tensor, stream = filled(gpu, 1), gpu.stream()
    gate = gpu.hold(stream)
    with torch.cuda.stream(stream):
        remote = mtier.offload(tensor.fill_(2), bank, non_blocking=True, dtype=torch.bfloat16)
    del tensor
    usurper = filled(gpu, 9)
    assert not remote.is_ready()
    gate.open()
    assert (values(remote.prefetch()), values(usurper)) == ({2}, {9})


def test_narrow_copy_lives_until_it_has_been_widened(gpu, bank):
    remote = mtier.offload(filled(gpu, 1), bank, dtype=torch.bfloat16)
    with_gaps = filled(gpu, 0, 2 * SIZE)[::2]
    gate = gpu.hold(_cuda.side_stream(gpu.device))
    remote.prefetch(with_gaps, reuse=True, non_blocking=True)
    remote[:0].prefetch(
        device="cpu"
    )  # which waits for the transfer, and not for the kernel after it
    usurper = gpu.put(torch.full((SIZE,), 9, dtype=torch.bfloat16))
    assert not remote.is_ready()
    gate.open()
    assert (values(remote.wait()), values(usurper)) == ({1}, {9})


@pytest.mark.parametrize("recorded", [False, True])
def test_view_is_not_reused_under_queued_kernels(gpu, recorded):
    mtier.reserve(8 * MIB, "ram", gpu.device)
    first, result, other = (filled(gpu, value, 2 * MIB) for value in (1, 0, 2))
    remote = mtier.offload(first, "tiny")  # which it fills
    user, idle = gpu.stream(), gpu.stream()
    view = remote.as_tensor()
    gate = gpu.hold(user)
    with torch.cuda.stream(user):
        result.copy_(view)
        if recorded:
            remote.record_stream(user)
        else:
            del remote, view
    remote = view = None
    second = mtier.offload(other, "tiny", stream=idle)
    gate.open()
    user.synchronize()
    assert (values(result), values(second.prefetch())) == ({1}, {2})


def test_time_out_is_not_an_end(gpu, bank):
    remote = mtier.offload(filled(gpu, 1), bank)
    gate = gpu.hold()
    remote.prefetch(non_blocking=True)
    with pytest.raises(mtier.MTierTimeoutError, match="goes on"):
        remote.wait(timeout=0.01)
    assert mtier.memory_allocated() == 4 * SIZE
    gate.open()
    assert values(remote.wait()) == {1}


def test_ctrl_c_interrupts_a_prefetch_and_the_data_stays(gpu, bank, monkeypatch):
    remote = mtier.offload(filled(gpu, 1), bank)
    gate = gpu.hold()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    with monkeypatch.context() as patched:
        gpus.before_waits(patched, lambda _: threading.Timer(0.01, _thread.interrupt_main).start())
        with pytest.raises(KeyboardInterrupt):
            remote.prefetch()
    gate.open()
    assert values(remote.prefetch()) == {1}


def test_cpu_copy_can_follow_a_stream_and_a_gpu_copy_follow_that(gpu, bank, open_when_waited_for):
    held = gpu.stream()
    gate = gpu.hold(held)
    remote = mtier.offload(torch.full((SIZE,), 3.0), bank, non_blocking=True, stream=held)
    assert not remote.is_ready()
    open_when_waited_for(gate)
    assert values(remote.prefetch(device=gpu.device)) == {3}


@pytest.mark.parametrize("compacted", [False, True])
def test_pinned_tensor_is_offloaded_after_the_copy_that_fills_it(
    gpu, bank, compacted, open_when_waited_for
):
    pinned, tensor = torch.zeros(SIZE).pin_memory(), filled(gpu, 4)
    open_when_waited_for(gpu.hold())
    pinned.copy_(tensor, non_blocking=True)
    assert values(mtier.offload(pinned[::2] if compacted else pinned, bank).prefetch()) == {4}


def test_thousands_of_transfers_are_taken_while_the_engine_is_held(gpu):
    # A real driver blocks callers once about a thousand operations wait on one stream.
    count, held = 15_000 if gpus.FAKE else 200, gpu.stream()
    mtier.reserve(16 * MIB, "ram", "cpu")
    gate = gpu.hold(held)
    remotes = [mtier.offload(torch.full((8,), i), "ram", True, held) for i in range(count)]
    assert not any(remote.is_ready() for remote in remotes)
    gate.open()
    backs = mtier.prefetch_many(remotes)
    assert torch.equal(torch.stack(backs)[:, 7], torch.arange(count))


def test_whole_is_not_ready_while_a_part_is_being_written(gpu, bank):
    remote, new = mtier.offload(filled(gpu, 1), bank), filled(gpu, 2, 8)
    gate = gpu.hold()
    remote[:8].copy_from(new, non_blocking=True)
    assert not remote.is_ready()
    gate.open()
    assert values(remote.prefetch()) == {1, 2}


def test_a_source_that_pytorch_did_not_allocate_is_held_until_it_is_copied(gpu, bank):
    tensor, stream = torch.from_dlpack(filled(gpu, 1)), gpu.stream()
    gate = gpu.hold(stream)
    remote = mtier.offload(tensor, bank, True, stream)
    del tensor
    usurper = filled(gpu, 9)
    gate.open()
    assert (values(remote.prefetch()), values(usurper)) == ({1}, {9})
