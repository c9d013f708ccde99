"""The public names from which the training helpers are built."""

import resource

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import mtier
from tests.harness import MIB, PATIENCE, until


def test_a_remote_tensor_describes_how_it_is_stored(connect, disk):
    connect("name=ram,kind=host,size=64MiB,reserve=0", disk)
    tensor = torch.randn(6, 4).t()
    narrow, on_disk = mtier.offload(tensor, dtype=torch.bfloat16), mtier.offload(tensor, 1)
    assert (narrow.stored_dtype, on_disk.stored_dtype) == (torch.bfloat16, torch.float32)
    assert (narrow.view_device, on_disk.view_device) == (torch.device("cpu"), None)
    assert (narrow.stride(), narrow.offset) == ((1, 4), 0)
    assert (on_disk[1:3].stride(), on_disk[1:3].offset) == ((1, 2), 4)
    assert (mtier.describe_bank().name, mtier.describe_bank(1).kind) == ("ram", "disk")
    assert mtier.parse_size("2MiB") == 2 * MIB


@pytest.mark.parametrize("fails", [False, True])
def test_a_held_source_is_kept_until_it_is_stored(connect, disk, fails):
    connect(disk)
    mtier.reserve(8 * MIB)
    tensor, limits = torch.ones(MIB), resource.getrlimit(resource.RLIMIT_FSIZE)
    memory = StorageWeakRef(tensor.untyped_storage())
    resource.setrlimit(resource.RLIMIT_FSIZE, (0 if fails else limits[0], limits[1]))
    try:
        [remote] = mtier.offload_many([tensor], non_blocking=True, hold=True)
        del tensor
        if fails:
            with pytest.raises(mtier.MTierError):
                remote.wait()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    if fails:
        assert not memory.expired()
        del remote
    until(memory.expired, "the source to be freed")
    assert fails or torch.equal(remote.prefetch(), torch.ones(MIB))


@pytest.mark.parametrize("bank", [0, 1])
def test_a_share_is_attached_as_remote_tensors(connect, disk, bank):
    connect("name=ram,kind=host,size=64MiB,reserve=0", disk)
    weight, bias = torch.randn(4, 6), torch.randn(6)
    mtier.publish("s", {"w": weight, "tied": weight, "t": weight.t(), "more": [bias, 7]}, bank)
    state = mtier.attach_remote("s")
    assert state["w"] is state["tied"]
    assert state["w"].offset == state["t"].offset != state["more"][0].offset
    assert torch.equal(state["t"].prefetch(), weight.t())
    assert torch.equal(state["more"][0].prefetch(non_blocking=True).wait(), bias)
    assert state["more"][1] == 7
    with pytest.raises(mtier.MTierError):
        state["w"].copy_from(weight * 2)
    assert torch.equal(state["w"].prefetch(), weight)


def test_the_cpu_has_no_fence():
    with pytest.raises(mtier.MTierInvalidArgumentError, match="no streams"):
        mtier.Fence("cpu")


@pytest.mark.gpu
def test_a_fence_follows_every_stream_or_one(gpu):
    side, tensor = gpu.stream(), torch.zeros(MIB, device="cuda")
    mtier.offload(tensor)
    gate = gpu.hold(side)
    with torch.cuda.stream(side):
        tensor.fill_(3)
    assert mtier.Fence(torch.cuda.current_stream()).wait(PATIENCE)
    fence = mtier.Fence("cuda")
    remote = mtier.offload(tensor, non_blocking=True, stream=fence.stream)
    assert (fence.wait(0.01), fence.is_ready(), remote.is_ready()) == (False, False, False)
    gate.open()
    assert fence.wait()
    assert remote.prefetch(device="cpu").unique().tolist() == [3]
