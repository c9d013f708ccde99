"""The helpers beside PyTorch's CUDA allocator: little room, pools and graphs."""

import concurrent.futures
import contextlib

import pytest
import torch
from torch import nn

import mtier
from mtier.training import _memory
from tests.harness import MIB
from tests.python import gpus
from tests.training.support import assert_same, everything

pytestmark = pytest.mark.gpu


class Scratch(torch.autograd.Function):
    """It takes so many bytes for a moment, in forward and in backward."""

    @staticmethod
    def forward(ctx, x, forward, backward):
        torch.empty(forward, dtype=torch.uint8, device=x.device)
        ctx.backward = backward
        return x.view_as(x)

    @staticmethod
    def backward(ctx, upstream):
        torch.empty(ctx.backward, dtype=torch.uint8, device=upstream.device)
        return upstream, None, None


@pytest.mark.parametrize(("forward", "backward"), [(0, 0), (100 * MIB, 0), (0, 60 * MIB)])
def test_activations_in_flight_give_way(ram, forward, backward):
    x = torch.randn(3 * MIB, device="cuda", requires_grad=True)

    def step(around):
        hidden = x
        with around as helper:
            for layer in range(16):
                hidden = Scratch.apply(
                    hidden.tanh(), *((forward, backward) if layer == 9 else (0, 0))
                )
        return torch.autograd.grad(hidden.sum(), x)[0].cpu(), helper

    expected, _ = step(contextlib.nullcontext())
    with gpus.room_for(138 * MIB):
        gradient, helper = step(mtier.offload_activations(resident_bytes=0))
    assert_same(gradient, expected)
    assert helper.stats.prefetched_bytes >= 14 * x.nbytes


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_loading_ahead_for_another_gpu_gives_way_there(ram):
    hidden = x = torch.zeros(MIB, device="cuda:0", requires_grad=True)
    with gpus.room_for(80 * MIB):
        with mtier.offload_activations(resident_bytes=0):
            for layer in range(33):
                hidden = hidden.to("cuda:1" if layer >= 30 else "cuda:0").sin()
        torch.cuda.synchronize(0)
        hidden.sum().backward()
    assert x.grad.unique().tolist() == [1]


def test_a_pool_in_a_host_bank_takes_none_of_the_gpus_room(ram):
    device, pool = torch.device("cuda", 0), mtier.cuda.mem_pool()
    torch.cuda.empty_cache()
    with torch.cuda.use_mem_pool(pool):
        table = torch.empty(128 * MIB, dtype=torch.uint8, device=device)
    assert _memory.free_bytes(table.device) >= torch.cuda.mem_get_info()[0] - 16 * MIB


def test_a_weight_from_dlpack_is_parked(ram):
    model = nn.ParameterList([torch.from_dlpack(torch.ones(MIB, device="cuda"))])
    with mtier.park(model) as parked:
        assert parked.size == 4 * MIB


def test_weights_loaded_ahead_give_way(ram):
    layers = nn.ModuleList(nn.Linear(3072, 1024, device="cuda") for _ in range(8)).eval()
    x = torch.randn(3072, device="cuda")
    expected = [layer(x).detach() for layer in layers]
    mtier.offload_weights(layers, ahead_bytes="1GiB")
    with gpus.room_for(100 * MIB):
        outputs = [Scratch.apply(layers[0](x), 60 * MIB, 0), *(layer(x) for layer in layers[1:])]
    assert_same(outputs, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_weights_loaded_ahead_for_another_gpu_give_way_there(ram):
    devices = ["cuda:1"] * 2 + ["cuda:0"] * 7
    layers = nn.ModuleList(nn.Linear(3072, 1024, device=device) for device in devices).eval()
    x = torch.randn(3072, device="cuda:1")
    expected = layers[0](x).detach()
    mtier.offload_weights(layers, ahead_bytes="1GiB")
    with gpus.room_for(100 * MIB):
        output = layers[0](x)
        torch.empty(60 * MIB, dtype=torch.uint8, device="cuda:0")
    assert_same(output, expected)


def test_optimizer_state_loaded_ahead_gives_way(ram):
    weights = [torch.zeros(3 * MIB, device="cuda") for _ in range(4)]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    inner = torch.optim.SGD(weights, lr=1, momentum=0.5)
    optimizer = mtier.OffloadOptimizer(inner, bucket_bytes=MIB)
    optimizer.step()
    with gpus.room_for(30 * MIB):
        optimizer.step()
    assert [weight.unique().item() for weight in weights] == [-2.5] * 4


@pytest.mark.parametrize("move", [mtier.park, mtier.offload_weights])
def test_a_tensor_in_a_pool_stays_there(ram, move):
    pool = mtier.cuda.mem_pool()
    with torch.cuda.use_mem_pool(pool):
        table = nn.Embedding(512, 64, device="cuda")
    model = nn.Sequential(table, nn.Linear(64, 64, bias=False, device="cuda")).eval()
    address = table.weight.data_ptr()
    with pytest.warns(
        mtier.MTierWarning, match="'0.weight' in memory, since it is in a memory pool"
    ):
        moved = move(model)
    assert moved.size == 64 * 64 * 4
    moved.restore()
    assert table.weight.data_ptr() == address


def captured(function):
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        function()
    with torch.cuda.graph(graph, stream=side):
        function()
    return graph


@pytest.mark.parametrize("move", [mtier.park, mtier.offload_weights])
def test_moving_is_refused_while_a_graph_may_use_the_tensors(ram, move):
    model, x = nn.Linear(8, 8, device="cuda").eval(), torch.ones(8, device="cuda")
    graph, address = captured(lambda: model(x)), model.weight.data_ptr()
    with pytest.raises(mtier.MTierInvalidArgumentError, match="1 captured CUDA graph,"):
        move(model)
    assert model.weight.data_ptr() == address
    move(nn.Linear(8, 8).eval()).restore()
    move(nn.Linear(8, 8, device="cuda").eval(), unrelated_graphs=True).restore()
    graph.reset()
    move(model).restore()
    captured(lambda: model(x))
    move(model).restore()


def test_state_that_a_graph_may_step_is_not_offloaded(ram):
    weight = torch.zeros(8, device="cuda")
    weight.grad = torch.ones_like(weight)
    sgd, adam = torch.optim.SGD([weight], momentum=0.5), torch.optim.Adam([weight])
    adam.step()
    graph = captured(sgd.step)
    with pytest.raises(mtier.MTierInvalidArgumentError, match="1 captured CUDA graph,"):
        mtier.OffloadOptimizer(sgd)
    assert mtier.OffloadOptimizer(adam).stats.offloaded_bytes == 64
    assert mtier.OffloadOptimizer(sgd, unrelated_graphs=True).stats.offloaded_bytes == 32
    graph.reset()


@pytest.mark.parametrize("on_its_thread", [True, False])
def test_activations_stay_while_a_graph_is_captured_and_do_not_spoil_it(ram, on_its_thread):
    x, offloader = torch.randn(MIB, device="cuda", requires_grad=True), everything()

    def forward():
        with offloader:
            return x.tanh().tanh().tanh().sum()

    graph = torch.cuda.CUDAGraph()
    capture = torch.cuda.graph(graph, capture_error_mode="thread_local")
    with concurrent.futures.ThreadPoolExecutor(1) as thread, capture:
        x.cos()
        loss = forward() if on_its_thread else thread.submit(forward).result()
    assert offloader.stats.offloaded_bytes == 0
    del graph, loss
    forward().backward()
    assert offloader.stats.offloaded_bytes > 0
