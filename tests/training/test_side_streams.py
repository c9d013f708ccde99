"""Programs that use a second stream, and are right in plain PyTorch, are right with each helper."""

import contextlib

import pytest
import torch
from torch import nn

import mtier
from tests.harness import MIB, run_python
from tests.python import gpus
from tests.training.support import assert_same, everything, train, transformer

pytestmark = pytest.mark.gpu


@contextlib.contextmanager
def aside(side):
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        yield


def join(side):
    torch.cuda.current_stream().wait_stream(side)


class Sine(torch.autograd.Function):
    """Its slope is made on the side stream, and backward uses it there or on its own."""

    @staticmethod
    def forward(ctx, x, side, late):
        x.record_stream(side)
        with aside(side):
            slope = x.cos()
        ctx.side, ctx.late = side, late
        ctx.save_for_backward(slope)
        return x.sin()

    @staticmethod
    def backward(ctx, upstream):
        [slope] = ctx.saved_tensors
        if ctx.late is not None:
            with aside(ctx.side):  # whose own memory this is, so nobody need be told
                ctx.late.append(slope.sum())
            return upstream, None, None
        join(ctx.side)
        slope.record_stream(torch.cuda.current_stream())
        return upstream * slope, None, None


def branching(layers, x, side, branch):
    hidden = layers[0](x)
    with aside(side):
        other = branch(hidden)
    hidden = layers[1](hidden)
    hidden = layers[2:-1](hidden)
    join(side)
    return other + hidden


def saves(layers, x, side, _):
    return branching(layers, x, side, layers[-1])


def only_reads(layers, x, side, _):
    return branching(layers, x, side, lambda hidden: hidden * 2)


def makes(layers, x, side, _):
    return layers[2:](Sine.apply(layers[:2](x), side, None))


def reads_in_backward(layers, x, side, late):
    return layers[4:](Sine.apply(layers[:4](x), side, late))


def results(model, seed, side, around):
    torch.manual_seed(seed)
    layers = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(9))).cuda()
    x, late = torch.randn(64, 64).cuda(), []
    with around() as helper:
        loss = model(layers, x, side, late).square().mean()
    loss.backward()
    torch.cuda.synchronize()
    assert helper is None or helper.stats.prefetched_bytes > 0
    return [p.grad for p in layers.parameters()], late


def compare(model):
    side = torch.cuda.Stream()
    for seed in range(3):  # a cached block that still holds the right values would hide a race
        ours = results(model, seed, side, everything)
        assert_same(ours, results(model, seed, side, contextlib.nullcontext))


MODELS = [saves, only_reads, makes, reads_in_backward]


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("bank", ["host", "disk"], indirect=True)
def test_gradients_are_the_same(bank, model):
    compare(model)


def test_what_is_kept_past_backward_may_be_used_on_the_stream_that_made_it(gpu):
    kept, side = [], gpu.stream()
    x = torch.zeros(MIB, device="cuda", requires_grad=True)

    class Keeping(Sine):
        @staticmethod
        def backward(ctx, upstream):
            kept.extend(ctx.saved_tensors)
            return upstream, None, None

    with everything() as offloader:
        loss = Keeping.apply(x, side, None).tanh().tanh().sum()
    offloader._forward._writer.queue.wait()
    loss.backward()
    torch.cuda.synchronize()
    address, gate = kept[0].data_ptr(), gpu.hold(side)
    with aside(side):
        doubled = kept.pop() * 2
    usurpers = [torch.full_like(x, 9) for _ in range(16)]
    gate.open()
    join(side)
    assert address not in [usurper.data_ptr() for usurper in usurpers]
    assert doubled.unique().tolist() == [2]


class Product(torch.autograd.Function):
    """Its weight's gradient is made on the side stream, which the program joins after backward."""

    @staticmethod
    def forward(ctx, x, weight, gradient, side):
        x.record_stream(side)
        ctx.save_for_backward(x, weight)
        ctx.gradient, ctx.side = gradient, side
        return x @ weight

    @staticmethod
    def backward(ctx, upstream):
        x, weight = ctx.saved_tensors
        upstream.record_stream(ctx.side)
        with aside(ctx.side):
            ctx.gradient.addmm_(x.t(), upstream)
        return upstream @ weight.t(), None, None, None


def test_a_record_made_in_forward_holds_for_a_read_in_backward(gpu):
    def gradients(around):
        torch.manual_seed(0)
        weights = [nn.Parameter(torch.randn(64, 64).cuda() / 8) for _ in range(8)]
        made = [torch.zeros_like(weight) for weight in weights]
        hidden, side = torch.randn(64, 64).cuda().requires_grad_(), gpu.stream()
        with around() as helper:
            for weight, gradient in zip(weights, made):
                hidden = Product.apply(hidden * 2, weight, gradient, side)
        torch.cuda.synchronize()
        if helper is not None:
            helper._forward._writer.queue.wait()
        gate = gpu.hold(side)
        hidden.sum().backward()
        gate.open()
        join(side)
        assert helper is None or helper.stats.prefetched_bytes > 0
        return made

    assert_same(gradients(everything), gradients(contextlib.nullcontext))


def test_a_record_made_in_forward_holds_for_what_is_kept_past_backward(gpu):
    kept, side = [], gpu.stream()

    class Deferring(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            x.record_stream(side)
            ctx.save_for_backward(x)
            return x * 2

        @staticmethod
        def backward(ctx, upstream):
            kept.extend(saved.detach() for saved in ctx.saved_tensors)
            return upstream * 2

    x = torch.zeros(MIB, device="cuda", requires_grad=True)
    with everything() as offloader:
        loss = Deferring.apply(x + 1).tanh().tanh().sum()
    offloader._forward._writer.queue.wait()
    loss.backward()
    torch.cuda.synchronize()
    address, gate = kept[0].data_ptr(), gpu.hold(side)
    with aside(side):
        doubled = kept.pop() * 2
    torch.cuda.current_stream().synchronize()
    usurpers = [torch.full_like(x, 9).cpu().cuda() for _ in range(16)]
    gate.open()
    join(side)
    assert address not in [usurper.data_ptr() for usurper in usurpers]
    assert doubled.unique().tolist() == [2]


def test_a_stream_that_waits_for_the_program_does_not_hold_up_narrowed_activations(gpu):
    x = torch.randn(MIB, device="cuda", requires_grad=True)

    def gradient():
        with mtier.offload_activations(resident_bytes=0, dtype=torch.bfloat16):
            loss = x.tanh().tanh().tanh().sum()
        return torch.autograd.grad(loss, x)[0].cpu()

    expected = gradient()
    gpu.hold(gpu.stream())
    torch.testing.assert_close(gradient(), expected, rtol=0, atol=0.02)


def test_a_result_that_is_read_after_the_block_and_dropped_is_not_reused(ram):
    side, x = torch.cuda.Stream(), torch.randn(MIB, device="cuda", requires_grad=True)
    with everything() as offloader:
        hidden = x.tanh()
        loss = hidden.sum()
    if offloader.stats.offloaded_bytes:
        offloader._forward._writer.queue.wait()
    with aside(side):
        doubled = hidden.detach() * 2
    del hidden
    torch.full_like(x, 9)
    join(side)
    assert_same(doubled, x.detach().tanh() * 2)
    loss.backward()


def test_a_stream_that_waits_for_the_program_holds_up_neither_pass_nor_the_step(gpu):
    """As NCCL's does, when a receive is posted long before its sender can send."""
    plain, model = transformer("cuda"), transformer("cuda")
    baseline = torch.optim.AdamW(plain.parameters())
    optimizer = mtier.OffloadOptimizer(torch.optim.AdamW(model.parameters()))
    assert train(model, optimizer, [0], everything) == pytest.approx(train(plain, baseline, [0]))
    expected = train(plain, baseline, [1, 2])
    gate = gpu.hold(gpu.stream())
    losses = train(model, optimizer, [1], everything)
    gate.open()
    torch.cuda.synchronize()
    assert losses + train(model, optimizer, [2], everything) == pytest.approx(expected)
    assert all(dict.get(own, "exp_avg").paged.remote for own in optimizer.state.values())


class Overlapping(torch.optim.SGD):
    """It steps on a side stream, for which the program waits later."""

    def step(self):
        with aside(self.side):
            super().step()


@pytest.mark.parametrize("per_parameter", [True, False])
def test_an_optimizer_may_step_on_its_own_stream(ram, per_parameter):
    models, side = [transformer("cuda"), transformer("cuda")], torch.cuda.Stream()
    for model in models:
        optimizer = Overlapping(model.parameters(), lr=0.1, momentum=0.9)
        optimizer.side = side
        if model is models[0]:
            optimizer = mtier.OffloadOptimizer(
                optimizer, bucket_bytes="10KiB", per_parameter=per_parameter
            )
        for step in range(3):
            for parameter in model.parameters():
                parameter.grad = torch.full_like(parameter, step + 1)
            optimizer.step()
            join(side)
    assert_same(*models)


@pytest.mark.parametrize("move", [mtier.park, mtier.offload_weights])
def test_weights_leave_after_every_stream_that_uses_them(ram, move):
    model, side = nn.Linear(64, 64, device="cuda").eval(), torch.cuda.Stream()
    with aside(side):
        nn.init.constant_(model.weight, 3)
    move(model).restore()
    assert model.weight.unique().tolist() == [3]


def test_a_streamed_weight_that_was_loaded_for_one_stream_may_be_used_on_another(ram):
    layers = nn.ModuleList(nn.Linear(64, 64, device="cuda") for _ in range(6)).eval()
    x, side = torch.randn(8, 64, device="cuda"), torch.cuda.Stream()
    expected = [layer(x).detach() for layer in layers]
    mtier.offload_weights(layers)
    with torch.no_grad():
        outputs = [layers[0](x)]  # which loads the next on this stream
        with aside(side):
            outputs.append(layers[1](x))
        outputs += [layer(x) for layer in layers[2:]]
    join(side)
    assert_same(outputs, expected)


OTHER_MACHINE = """
import torch, mtier
from tests.training import test_side_streams as own
from tests.training.recipes import ALL, Helpers
from tests.training.test_pairings import run
for model in own.MODELS:
    own.compare(model)
torch.use_deterministic_algorithms(True)
device = torch.device("cuda")
own.assert_same(run(Helpers(ALL), device), run(Helpers(ALL, used=False), device))
"""


@pytest.mark.parametrize(
    "variables",
    [
        pytest.param(
            {"FAKE_CUDA_DRIVER_VERSION": "12040"},
            marks=pytest.mark.skipif(not gpus.FAKE, reason="only a fake driver can be older"),
            id="old-driver",
        ),
        pytest.param({"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}, id="expandable"),
        pytest.param({"CUDA_DEVICE_MAX_CONNECTIONS": "1"}, id="one-connection"),
    ],
)
def test_it_holds_under_other_settings(ram, variables):
    result = run_python(
        OTHER_MACHINE, MTIER_SOCKET=ram.socket, CUBLAS_WORKSPACE_CONFIG=":4096:8", **variables
    )
    assert (result.returncode, b"violation" in result.stderr) == (0, False), result.stderr.decode()
