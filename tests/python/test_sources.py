"""What the program may do to its tensors while a non-blocking copy uses them."""

import contextlib
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import mtier
from mtier import _transfer
from mtier._library import native
from tests.agent.support import Agent
from tests.harness import MIB, PATIENCE, until
from tests.python import gpus
from tests.python.samples import needs_torch
from tests.python.test_disk import failing_writes
from tests.training.support import LateCopies

SIZE = 16 << 10
STORES = {
    "offload": lambda t, bank: mtier.offload(t, bank, non_blocking=True),
    "many": lambda t, bank: mtier.offload_many([t], bank, non_blocking=True)[0],
    "copy_from": lambda t, bank: mtier.allocate(t.shape, bank_id=bank).copy_from(t, True),
}


@pytest.fixture
def hold(device, monkeypatch):
    """A function, after which no copy begins until something waits for it."""
    if device.type == "cpu" and not gpus.FAKE:
        pytest.skip("copies are held by the fake driver's streams")
    for bank in ("ram", "ssd"):
        mtier.reserve(MIB, bank, device)

    def begin():
        if device.type == "cpu":
            undo.callback(LateCopies(monkeypatch).close)
            return
        gate = undo.enter_context(contextlib.closing(gpus.Gpu())).hold()
        gpus.before_waits(monkeypatch, lambda _: gate.open())

    with contextlib.ExitStack() as undo:
        yield begin


@pytest.fixture(params=["ram", "ssd"])
def bank(request):
    return request.param


def ones(device, size=SIZE):
    return torch.ones(size, device=device)


def are_ones(tensor):
    return bool(tensor.cpu().eq(1).all())


def lost():
    return pytest.raises(mtier.MTierDataLossError, match=r"changed in place.*wait\(\)")


def await_ends_unseen():
    """Without a call that tells mtier of them."""
    until(lambda: not native.transfers_under_way())


@pytest.mark.parametrize("store", STORES)
def test_a_write_under_the_copy_is_an_error_on_every_way_back(device, hold, bank, store):
    tensor = ones(device)
    hold()
    remote = STORES[store](tensor, bank)
    tensor[: tensor.is_cpu].fill_(
        2
    )  # the simulated GPU would report a write of any bytes as a race
    ways = [
        lambda: remote.prefetch(non_blocking=True).wait(),
        *(remote.wait, remote.prefetch, remote[:4].prefetch),
        lambda: mtier.prefetch_many([remote], device="cpu"),
    ]
    for way in ways + [remote.as_tensor] * (bank == "ram"):
        with lost():
            way()
    assert are_ones(remote.copy_from(ones(device)).prefetch())


def test_a_write_that_is_still_under_way_when_the_copy_ends_is_an_error(daemon):
    tensor = torch.ones(4 * MIB)
    mtier.reserve(32 * MIB)
    for _ in range(3):
        remote = mtier.offload(tensor.fill_(1), non_blocking=True)
        tensor.lgamma_()  # which takes far longer than the copy
        with contextlib.suppress(mtier.MTierDataLossError):
            assert are_ones(remote.prefetch())


@pytest.mark.parametrize("in_thread", [False, True])
def test_a_write_after_a_wait_is_no_error(device, bank, in_thread):
    def work():
        tensor = ones(device)
        remote = mtier.offload(tensor, bank, non_blocking=True)
        await_ends_unseen()
        remote[:1].wait()
        tensor.fill_(2)
        return are_ones(remote.prefetch())

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(work).result(PATIENCE) if in_thread else work()


def test_a_write_after_the_copy_has_ended_needs_no_wait(device, bank):
    tensor = ones(device)
    remote = mtier.offload(tensor, bank, non_blocking=True)
    await_ends_unseen()
    tensor.fill_(2)
    assert are_ones(remote.prefetch())


@pytest.mark.gpu
def test_a_write_right_after_synchronize_is_no_error(gpu, monkeypatch):
    monkeypatch.setattr(native, "call_on_main_thread", lambda _: None)
    tensor = ones(gpu.device)
    remote = mtier.offload(tensor, "ram", non_blocking=True)
    torch.cuda.synchronize()
    tensor.fill_(2)
    assert are_ones(remote.prefetch())


@pytest.mark.parametrize("kind", ["small", "row", "inference", "into_part"])
def test_what_no_version_counter_speaks_for_is_copied_at_the_call(device, hold, bank, kind):
    with torch.inference_mode(kind == "inference"):
        whole = ones(device, {"small": 8, "row": 2 * SIZE}.get(kind, SIZE))
        table = mtier.allocate((1, SIZE), bank_id=bank)
        hold()
        if kind == "into_part":
            remote = table[0].copy_from(whole, non_blocking=True)
        else:
            remote = mtier.offload(whole[:SIZE], bank, non_blocking=True)
        whole.fill_(2)
    assert are_ones(remote.prefetch())


def test_such_copies_are_bounded(device, hold, bank, monkeypatch):
    monkeypatch.setattr(_transfer, "_MOST_COPIED_BYTES", 2 * 4 * SIZE)
    rows = ones(device, (3, SIZE))
    hold()
    remotes = [mtier.offload(row, bank, non_blocking=True) for row in rows[:2]]
    # A CPU tensor goes straight into a host bank.
    needed = 0 if (device.type, bank) == ("cpu", "ram") else 2 * 4 * SIZE
    assert sum(_transfer._copied_bytes.values()) == needed
    remotes.append(mtier.offload(rows[2], bank, non_blocking=True))
    assert remotes[2].is_ready()
    rows.fill_(2)
    assert all(map(are_ones, mtier.prefetch_many(remotes)))


@pytest.mark.gpu
def test_with_no_room_for_such_a_copy_the_offload_blocks(gpu):
    whole = ones(gpu.device, 6 * MIB)
    with gpus.room_for(0):
        remote = mtier.offload(whole[1:], "hbm", non_blocking=True)
    whole.fill_(2)
    assert are_ones(remote.prefetch()[::4096])


RESIZES = {
    "storage": lambda t: t.untyped_storage().resize_(0),
    "storage_and_back": lambda t: (t.untyped_storage().resize_(0).resize_(4 * SIZE), t.fill_(2)),
    "larger": lambda t: t.resize_(4 * SIZE).fill_(2),
    "as_another": lambda t: t.resize_as_(t.new_empty(4 * SIZE)).fill_(2),
    "other_memory": lambda t: setattr(t, "data", t.new_empty(0)),
}


@pytest.mark.parametrize("resize", RESIZES)
def test_a_source_may_be_resized(device, hold, bank, resize):
    tensor = ones(device)
    hold()
    remote = mtier.offload(tensor, bank, non_blocking=True)
    RESIZES[resize](tensor)
    usurper = torch.full((SIZE,), 9.0, device=device)
    assert are_ones(remote.prefetch())
    assert usurper.cpu().eq(9).all()


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_a_source_may_be_moved_to_shared_memory(hold, bank):
    tensor = torch.ones(SIZE)
    hold()
    remote = mtier.offload(tensor, bank, non_blocking=True)
    tensor.share_memory_().fill_(2)
    assert are_ones(remote.prefetch())


@pytest.mark.parametrize("transposed", [False, True])
def test_a_destination_may_be_resized(device, hold, bank, transposed):
    remote, target = mtier.offload(ones(device, (128, 128)), bank), ones(device, (128, 128)) * 0
    hold()
    remote.prefetch(target.t() if transposed else target, non_blocking=True)
    assert are_ones(target.resize_(512, 128)[:128])
    remote.wait()


def test_a_source_may_be_the_destination_of_its_own_prefetch(device, hold, bank):
    tensor = ones(device)
    hold()
    remote = mtier.offload(tensor, bank, non_blocking=True)
    assert are_ones(remote.prefetch(tensor, reuse=True, non_blocking=True).wait())
    assert are_ones(remote.prefetch())


def test_an_optimizer_that_bumps_no_version_waits_for_the_copy(device, hold):
    class ThroughData(torch.optim.SGD):
        def step(self):
            weight.data.add_(1)

    weight = torch.nn.Parameter(ones(device))
    optimizer = ThroughData([weight], lr=1)
    hold()
    remote = mtier.offload(weight, "ram", non_blocking=True)
    optimizer.step()
    assert are_ones(remote.prefetch())


@needs_torch("2.5")
@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_a_write_to_a_dtensor_is_seen(hold, tmp_path):
    from torch import distributed
    from torch.distributed.tensor import DeviceMesh, DTensor, Shard

    distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        tensor = DTensor.from_local(torch.ones(SIZE), DeviceMesh("cpu", [0]), [Shard(0)])
        hold()
        assert are_ones(mtier.offload(tensor, non_blocking=True).prefetch())
        remote = mtier.offload(tensor, non_blocking=True)
        tensor.add_(1)
        with lost():
            remote.prefetch()
    finally:
        distributed.destroy_process_group()


@pytest.mark.parametrize("store", STORES)
def test_a_source_is_kept_while_the_drive_fails(device, hold, store):
    expected, other = torch.randn(128, 256).t(), mtier.offload(ones(device), "ssd")
    tensor = expected.to(device, copy=True)
    with failing_writes():
        hold()
        remote = STORES[store](tensor, "ssd")
        del tensor
        mtier.prefetch_many([remote, other], reuse=True, non_blocking=True)
        assert torch.equal(remote.wait().cpu(), expected)
        assert are_ones(other.wait())
        assert torch.equal(remote[3:90:2].prefetch().cpu(), expected[3:90:2])
        assert torch.equal(mtier.prefetch_many([other, remote], device="cpu")[1], expected)


def test_a_wait_tells_of_a_failed_write_and_the_source_may_then_be_written(device):
    tensor = torch.full((SIZE,), 1.001, device=device)
    mtier.offload(tensor, dtype=torch.bfloat16)  # compiling its kernel writes files
    with failing_writes():
        remote = mtier.offload(tensor, "ssd", non_blocking=True, dtype=torch.bfloat16)
        with pytest.raises(mtier.MTierOutOfMemoryError, match="ulimit -f"):
            remote.wait()
        tensor.fill_(2)
        with pytest.raises(mtier.MTierOutOfMemoryError, match="ulimit -f"):
            remote[:4].copy_from(tensor[:4], non_blocking=True)
        assert are_ones(remote.prefetch(reuse=True))
    remote[:4].copy_from(tensor[:4])
    assert remote.prefetch().cpu().sum() == SIZE + 4


@pytest.mark.full
def test_a_source_is_kept_while_its_agent_is_silent(connect, tmp_path):
    agent = Agent(tmp_path / "agent.sock", grace="1s")
    try:
        connect(agent.bank_spec())
        other = mtier.offload(torch.ones(SIZE))
        os.kill(agent.pid, signal.SIGSTOP)
        assert are_ones(mtier.offload(torch.ones(SIZE), non_blocking=True).prefetch())
        other.free()
    finally:
        os.kill(agent.pid, signal.SIGCONT)
        agent.stop()
