"""The life of a remote tensor, its parts and its views."""

import copy
import ctypes
import gc
import io
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import mtier
from tests.harness import MIB, until
from tests.python.samples import LAYOUTS, random, same

pytestmark = pytest.mark.usefixtures("daemon")


def test_it_describes_itself():
    remote = mtier.offload(torch.ones(2, 3), "ram", dtype=torch.float16)
    assert (remote.bank_id, remote.device, remote.size) == (0, torch.device("cpu"), 12)
    assert ctypes.string_at(remote.remote_addr, 2) == b"\x00\x3c"
    assert repr(remote) == (
        "RemoteTensor(shape=(2, 3), dtype=torch.float32, stored_as=torch.float16, device='cpu', "
        "bank_id=0, size=12)"
    )
    remote.free()
    assert repr(remote).endswith("size=12, freed)")


def test_prefetch_frees_unless_told_to_reuse():
    tensor = random(100)
    remote = mtier.offload(tensor)
    assert same(remote.prefetch(reuse=True), tensor)
    assert mtier.memory_allocated() == mtier.memory_allocated("ram") == 400
    assert same(remote.prefetch(), tensor)
    assert mtier.memory_allocated() == 0
    with pytest.raises(mtier.MTierInvalidArgumentError, match="reuse=True"):
        remote.prefetch()


def test_dropping_it_frees_it_without_the_collector():
    gc.disable()
    try:
        mtier.offload(random(MIB), non_blocking=True).prefetch(non_blocking=True)
        mtier.offload(random(8))[2:].as_tensor()
        assert mtier.memory_allocated() == 0
    finally:
        gc.enable()


def test_second_free_leaves_the_next_holder_of_its_memory_alone():
    first = mtier.offload(random(100))
    address = first.remote_addr
    first.free()
    tensor = random(100)
    second = mtier.offload(tensor)
    assert second.remote_addr == address
    first.free()
    assert same(second.prefetch(), tensor)


@pytest.mark.parametrize(
    "use",
    [
        lambda r: r.prefetch(),
        lambda r: r.prefetch(torch.empty(4)),
        lambda r: mtier.prefetch_many([r]),
        lambda r: r.copy_from(torch.empty(4)),
        lambda r: r.as_tensor(),
        lambda r: r[0],
        lambda r: r.remote_addr,
        lambda r: r.wait(),
        lambda r: r.is_ready(),
    ],
)
def test_freed_handle_is_refused(use):
    remote = mtier.offload(torch.ones(4))
    remote.free()
    with pytest.raises(mtier.MTierInvalidArgumentError, match="has been freed"):
        use(remote)


def test_wait_returns_none_after_an_offload_and_the_tensor_after_a_prefetch():
    tensor = random(MIB)
    remote = mtier.offload(tensor, non_blocking=True)
    assert remote.wait() is None
    assert remote.is_ready()
    assert remote.prefetch(non_blocking=True) is remote
    with pytest.raises(mtier.MTierInvalidArgumentError, match=r"Call wait\(\)"):
        remote.prefetch()
    until(remote.is_ready)
    back = remote.wait(timeout=0)
    assert same(back, tensor)
    assert remote.wait() is back
    assert mtier.memory_allocated() == 0


def test_it_does_not_keep_the_tensor_that_wait_returned():
    remote = mtier.offload(random(MIB))
    back = weakref.ref(remote.prefetch(reuse=True, non_blocking=True).wait())
    assert back() is None


def test_source_is_let_go_when_its_copy_ends_though_nobody_waits():
    memory = (ctypes.c_uint8 * (4 * MIB))()
    alive = weakref.ref(memory)
    remote = mtier.offload(torch.frombuffer(memory, dtype=torch.uint8), non_blocking=True)
    del memory
    until(lambda: alive() is None, "the source to be freed")
    assert not remote.prefetch().any()


def test_allocate_has_no_source():
    remote = mtier.allocate((3, 5), dtype=torch.int16, bank_id=0, device="cpu")
    assert (remote.shape, remote.dtype, remote.size) == ((3, 5), torch.int16, 30)
    tensor = random(5, 3, dtype=torch.int16).t()
    assert remote.copy_from(tensor) is remote
    back = remote.prefetch()
    assert same(back, tensor)
    assert back.is_contiguous()
    assert (mtier.allocate(7).shape, mtier.allocate([]).dtype) == ((7,), torch.float32)


@pytest.mark.parametrize("layout", sorted(set(LAYOUTS) - {"scalar"}))
def test_parts_read_and_write_as_a_tensors_would(layout):
    tensor = LAYOUTS[layout](random(4, 6, 8, 10))
    remote, model = mtier.offload(tensor), tensor.clone()
    for index in (0, -1, slice(1, 2), slice(1, None), slice(None, None, 2), slice(9, 1), slice(99)):
        assert same(remote[index].prefetch(), model[index])
        model[index] = new = random(*model[index].shape)
        remote[index].copy_from(new, non_blocking=True)
        assert same(remote.prefetch(reuse=True), model)
        assert same(remote[index].as_tensor(), model[index])
    assert len(remote) == len(list(remote)) == len(tensor)
    if tensor.numel():
        assert same(remote[1:][0][-1].prefetch(), model[1][-1])


@pytest.mark.parametrize("index", [4, -5, "0", 1.0, True, None, (0, 1), slice(None, None, -1)])
def test_index_that_is_not_a_row_is_refused(index):
    with pytest.raises(mtier.MTierInvalidArgumentError):
        mtier.offload(torch.ones(4, 2))[index]


def test_view_shares_the_block_and_keeps_it_alive():
    remote = mtier.offload(torch.zeros(4, 6).t())
    view = remote.as_tensor()
    assert view.data_ptr() == remote.remote_addr
    view[2] = 7
    assert remote[2].prefetch().tolist() == [7] * 4
    row = view[2]
    remote.free()
    del view
    others = [mtier.offload(torch.ones(4, 6)) for _ in range(8)]
    assert row.tolist() == [7] * 4
    del row, others
    assert mtier.memory_allocated() == 0


def test_copies_between_a_block_and_its_own_view_do_not_trip_over_themselves():
    tensor = torch.arange(float(MIB))
    remote = mtier.offload(tensor)
    view = remote.as_tensor()
    remote[1:].copy_from(view[:-1])
    assert torch.equal(view[1:], tensor[:-1])
    remote[1:].prefetch(dst_tensor=view[:-1])
    assert torch.equal(view[:-1], tensor[:-1])


def test_it_cannot_be_saved_in_place_of_its_data():
    remote = mtier.offload(torch.ones(2))
    for save in (copy.copy, copy.deepcopy, lambda r: torch.save({"w": r}, io.BytesIO())):
        with pytest.raises(mtier.MTierInvalidArgumentError, match="cannot be saved"):
            save(remote)


def test_abandoned_prefetches_leave_a_bank_of_ten_empty(connect):
    connect("kind=host,size=10MiB")
    tensor = random(MIB, dtype=torch.uint8)
    for _ in range(1000):
        mtier.offload(tensor, non_blocking=True).prefetch(non_blocking=True)
    assert mtier.memory_allocated() == 0
    assert mtier.allocate(10 * MIB, torch.uint8).size == 10 * MIB


def test_threads_share_one_connection():
    def churn(seed):
        for step in range(60):
            tensor = torch.full((1 + (seed * 7919 + step * 104729) % MIB,), seed * 100 + step)
            remote = mtier.offload(tensor, non_blocking=step % 2 == 0)
            assert torch.equal(remote.prefetch(), tensor)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(churn, range(6)))
    assert mtier.memory_allocated() == 0


@pytest.mark.parametrize("many", [False, True])
def test_waiting_for_the_whole_finishes_the_prefetches_of_its_parts(many):
    tensor, target = torch.randn(6, 8), torch.zeros(6, 8)
    remote = mtier.offload(tensor, dtype=torch.bfloat16)
    if many:
        mtier.prefetch_many([remote[i] for i in range(6)], list(target), non_blocking=True)
    else:
        for row in range(6):
            remote[row].prefetch(target[row], non_blocking=True)
    remote.wait()
    assert same(target, tensor.bfloat16().float())
    target.zero_()
    remote.wait()
    assert not target.any()


def test_a_block_that_needed_a_lease_is_freed_at_once():
    for _ in range(20):
        mtier.memory.clear_cache()
        mtier.offload(torch.ones(4)).free()
        assert mtier.memory_allocated() == 0
