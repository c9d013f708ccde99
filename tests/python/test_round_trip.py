"""What comes back equals what went in, whatever it was."""

import pytest
import torch

import mtier
from mtier import _layout
from tests.harness import MIB
from tests.python.samples import DTYPES, LAYOUTS, bits, needs_torch, present, random, same

pytestmark = pytest.mark.usefixtures("any_bank")


@pytest.mark.parametrize("non_blocking", [False, True])
def test_every_dtype_in_every_layout_comes_back_bit_for_bit(non_blocking):
    for dtype in DTYPES:
        for name, arrange in LAYOUTS.items():
            tensor = arrange(random(4, 6, 8, 10, dtype=dtype))
            before = bits(tensor).clone()
            remote = mtier.offload(tensor, non_blocking=non_blocking)
            assert (remote.shape, remote.dtype) == (tensor.shape, dtype)
            assert remote.size == tensor.numel() * _layout.item_size(dtype)
            back = remote.prefetch(non_blocking=True).wait() if non_blocking else remote.prefetch()
            assert same(back, tensor), (dtype, name)
            assert torch.equal(bits(tensor), before)
    assert mtier.memory_allocated() == 0


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_is_compacted_in_the_same_dimension_order(layout):
    tensor = LAYOUTS[layout](random(4, 6, 8, 10))
    assert (
        mtier.offload(tensor).prefetch().stride() == tensor.clone().stride() or not tensor.numel()
    )


@pytest.mark.parametrize("size", [1, 255, 4095, 4097, 256 * 1024 + 1, 33 * MIB + 3])
def test_odd_sizes_leave_their_neighbours_alone(size):
    tensors = [random(size, dtype=torch.uint8) for _ in range(3)]
    remotes = [mtier.offload(tensor) for tensor in tensors]
    for remote, tensor in zip(remotes, tensors):
        padded = torch.zeros(size + 2, dtype=torch.uint8)
        remote.prefetch(dst_tensor=padded[1:-1])
        assert torch.equal(padded[1:-1], tensor)
        assert padded[0] == padded[-1] == 0


def test_conjugate_and_negative_bits_are_resolved():
    z = torch.randn(5, 3, dtype=torch.complex64)
    for lazy in (z.conj(), z.conj().imag, torch._neg_view(z.real.clone())):
        assert lazy.is_conj() or lazy.is_neg()
        back = mtier.offload(lazy).prefetch()
        assert not back.is_conj()
        assert not back.is_neg()
        assert torch.equal(back, lazy)


def test_destination_may_have_any_layout():
    tensor = torch.randn(6, 8, dtype=torch.complex64)
    remote = mtier.offload(tensor)
    wide = torch.zeros(6, 16, dtype=tensor.dtype)
    for target in (
        torch.empty_like(tensor.t().contiguous()).t(),
        wide[:, ::2],
        tensor.clone().conj(),
    ):
        assert remote.prefetch(dst_tensor=target, reuse=True) is target
        assert torch.equal(target, tensor)
    assert not wide[:, 1::2].any()


def test_parameter_is_offloaded_and_restored_outside_autograd():
    weight = torch.nn.Parameter(torch.randn(4, 4))
    saved = weight.detach().clone()
    remote = mtier.offload(weight)
    assert not remote.prefetch(reuse=True).requires_grad
    weight.data.zero_()
    assert remote.prefetch(dst_tensor=weight) is weight
    assert torch.equal(weight, saved)
    assert weight.grad_fn is None


@pytest.mark.parametrize("non_blocking", [False, True])
@pytest.mark.parametrize("transposed", [False, True])
def test_backward_notices_a_saved_tensor_that_prefetch_overwrote(non_blocking, transposed):
    saved = torch.randn(3, 3)
    loss = (torch.randn(3, 3, requires_grad=True) * saved).sum()
    remote = mtier.offload(torch.zeros(3, 3))
    remote.prefetch(saved.t() if transposed else saved, non_blocking=non_blocking)
    remote.wait()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inference_tensors_move_in_and_out_of_inference_mode():
    with torch.inference_mode():
        tensor, target = torch.randn(4, 4), torch.empty(4, 4)
        remote = mtier.offload(tensor.t())
    assert torch.equal(remote.prefetch(dst_tensor=target), tensor.t())


def test_prefetching_many_frees_them_but_for_what_a_part_still_needs():
    before = mtier.memory.active_memory()
    mtier.prefetch_many(mtier.offload_many([torch.ones(256)] * 3))
    assert mtier.memory.active_memory() == before
    remotes = mtier.offload_many([torch.arange(256), torch.ones(256)])
    part = remotes[0][5]
    mtier.prefetch_many(remotes)
    assert (part.prefetch().item(), mtier.memory.active_memory()) == (5, before)


def test_narrowing_stores_less_and_restores_the_dtype():
    tensor = torch.randn(32, 16).t()
    remote = mtier.offload(tensor, dtype=torch.bfloat16)
    assert (remote.dtype, remote.size) == (torch.float32, tensor.numel() * 2)
    assert mtier.memory_allocated() == remote.size
    assert same(remote.prefetch(reuse=True), tensor.bfloat16().float())
    remote.copy_from(-tensor)
    assert same(remote.prefetch(non_blocking=True).wait(), (-tensor).bfloat16().float())


@pytest.mark.parametrize("dtype", present("int64 bool complex64 float16 float8_e5m2"))
def test_only_wider_floats_narrow(dtype):
    tensor = random(64, dtype=dtype)
    remote = mtier.offload(tensor, dtype=torch.bfloat16)
    assert remote.size == 64 * _layout.item_size(dtype)
    assert same(remote.prefetch(), tensor)


@needs_torch("2.5")
def test_dtensor_moves_its_local_shard(tmp_path):
    from torch import distributed
    from torch.distributed.tensor import DeviceMesh, DTensor, Shard

    distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        mesh = DeviceMesh("cpu", [0])
        local = torch.randn(4, 3)
        remote = mtier.offload(DTensor.from_local(local, mesh, [Shard(0)]))
        assert type(remote.prefetch(reuse=True)) is torch.Tensor
        target = DTensor.from_local(torch.zeros(4, 3), mesh, [Shard(0)])
        assert remote.prefetch(dst_tensor=target) is target
        assert torch.equal(target.to_local(), local)
    finally:
        distributed.destroy_process_group()


def test_default_device_does_not_change_where_a_tensor_comes_back():
    tensor = torch.randn(6, 8).t()
    with torch.device("meta"):
        back = mtier.offload(tensor)[2:5].prefetch()
    assert torch.equal(back, tensor[2:5])


def test_list_moves_as_one_and_its_items_live_alone():
    tensors = [arrange(random(4, 6, 8, 10)) for arrange in LAYOUTS.values()]
    first, *rest = mtier.offload_many(tensors)
    assert same(first.prefetch(), tensors[0])
    assert all(map(same, mtier.prefetch_many(rest), tensors[1:]))
    assert mtier.memory_allocated() == 0
    assert mtier.offload_many([]) == mtier.prefetch_many([]) == []


def test_dict_keeps_its_keys_and_fills_destinations_by_key():
    state = torch.nn.Sequential(torch.nn.Linear(300, 400), torch.nn.BatchNorm1d(4)).state_dict()
    remotes = mtier.offload_many(state, non_blocking=True)
    targets = {key: torch.empty_like(state[key]) for key in reversed(state)}
    assert mtier.prefetch_many(remotes, targets, non_blocking=True) == remotes
    assert list(remotes) == list(state)
    for key, remote in remotes.items():
        assert remote.wait() is targets[key]
        assert same(targets[key], state[key])
    assert mtier.memory_allocated() == 0


def test_a_tensor_with_no_memory_of_its_own_is_a_source_and_no_destination():
    class Elsewhere(torch.Tensor):
        def mtier_source(self):
            return values

    values = random(6)
    tensor = torch.zeros(6).as_subclass(Elsewhere)
    remotes = [mtier.offload(tensor), *mtier.offload_many([tensor], non_blocking=True)]
    remotes.append(mtier.allocate(6).copy_from(tensor))
    with pytest.raises(mtier.MTierInvalidArgumentError, match="Elsewhere"):
        remotes[0].prefetch(tensor)
    assert all(same(remote.prefetch(), values) for remote in remotes)
    mtier.publish("elsewhere", {"w": tensor})
    assert same(mtier.attach("elsewhere", device="cpu")["w"], values)
