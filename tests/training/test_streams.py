"""The helpers with CUDA tensors on held streams, and the hooks called by hand."""

import pytest
import torch

import mtier
from mtier.training import _storage
from mtier.training._saved_tensor import unpack
from mtier.training._weight_pager import UseOrder, WeightPager
from tests.harness import MIB
from tests.python.test_cuda_ordering import (  # noqa: F401 (fixtures)
    SIZE,
    bank,
    filled,
    open_when_waited_for,
    values,
)

pytestmark = pytest.mark.gpu


def empty(gpu):
    return torch.empty_strided((SIZE,), (1,), dtype=torch.float32, device=gpu.device)


def in_backward(function):
    anchor = torch.ones((), requires_grad=True).clone()
    anchor.register_hook(lambda _: function() and None)
    anchor.backward()


def test_activations_leave_after_their_kernels_and_their_memory_is_reused_safely(
    gpu,
    bank,  # noqa: F811
    open_when_waited_for,  # noqa: F811
):
    producer, consumer = gpu.stream(), gpu.stream()
    results = [filled(gpu, 0) for _ in range(12)]
    open_when_waited_for(gpu.hold(producer))
    offloader = mtier.offload_activations(bank, resident_bytes=0, in_flight_bytes=3 * MIB)
    with offloader, torch.cuda.stream(producer):
        saved = [offloader._pack(empty(gpu).fill_(number)) for number in range(12)]
    offloader._forward._writer.queue.wait()
    assert mtier.memory_allocated() == 12 * MIB

    def backward():
        # Each is used on another stream than the one that was current when it began to load.
        for number in reversed(range(12)):
            with torch.cuda.stream((consumer, producer)[number % 2]):
                results[number].copy_(unpack(saved.pop()))
                empty(gpu).fill_(-1)

    in_backward(backward)
    producer.synchronize(), consumer.synchronize()
    assert list(map(values, results)) == [{number} for number in range(12)]
    assert (offloader.stats.prefetched_bytes, mtier.memory_allocated()) == (12 * MIB, 0)


def test_an_activation_follows_the_stream_that_saved_it(gpu, bank):  # noqa: F811
    producer = gpu.stream()
    gate = gpu.hold(producer)
    with mtier.offload_activations(bank, resident_bytes=0) as offloader:
        with torch.cuda.stream(producer):
            saved = offloader._pack(empty(gpu).fill_(5))
        offloader._pack(empty(gpu))  # which sends the first, from another stream
    (activation,) = saved.moved[2].args
    assert not activation.remote.is_ready()
    gate.open()
    offloader._forward._writer.queue.wait()
    assert values(unpack(saved)) == {5}


class Delaying(torch.optim.Optimizer):
    """Each parameter becomes its gradient of the step before."""

    def __init__(self, params, gpu):
        super().__init__(params, {})
        self.gpu = gpu

    def step(self):
        for p in self.param_groups[0]["params"]:
            own = self.state[p]
            if "last" in own:
                p.copy_(own["last"])
            else:
                own["last"] = empty(self.gpu)
            own["last"].copy_(p.grad)
            empty(self.gpu).fill_(-1)


@pytest.mark.parametrize("per_parameter", [True, False])
def test_optimizer_state_follows_the_kernels_of_its_step(
    gpu,
    bank,  # noqa: F811
    open_when_waited_for,  # noqa: F811
    per_parameter,
):
    weights = [filled(gpu, 0) for _ in range(6)]
    for weight in weights:
        weight.grad = filled(gpu, 0)
    optimizer = mtier.OffloadOptimizer(
        Delaying(weights, gpu), bank, bucket_bytes=MIB, per_parameter=per_parameter
    )
    for step in range(3):
        open_when_waited_for(gpu.hold())
        for number, weight in enumerate(weights):
            weight.grad.fill_(10 * step + number)
        optimizer.step()
        assert mtier.memory_allocated() == 6 * MIB
    assert list(map(values, weights)) == [{10 + number} for number in range(6)]


def test_a_weight_is_not_loaded_over_one_that_kernels_still_read(gpu, bank):  # noqa: F811
    pager = WeightPager(bank)
    weights = [pager.add(mtier.offload(filled(gpu, n), bank), gpu.device) for n in range(8)]
    pager.order = UseOrder(weights)
    pager.window = 2 * MIB
    results = [filled(gpu, -1) for _ in range(16)]
    for number, result in enumerate(results):
        result.copy_(_storage.flat(*pager.use([weights[number % 8]]), torch.float32))
    assert list(map(values, results)) == [{number % 8} for number in range(16)]


def test_parking_follows_queued_kernels(gpu, bank, open_when_waited_for):  # noqa: F811
    model = torch.nn.Module()
    model.register_buffer("own", filled(gpu, 0))
    open_when_waited_for(gpu.hold())
    model.own.fill_(3)
    with mtier.park(model, bank_id=bank):
        assert mtier.memory_allocated() == MIB
        empty(gpu).fill_(-1)
    assert values(model.own) == {3}
