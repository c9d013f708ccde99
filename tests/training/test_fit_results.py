"""Whatever the plan, a fitted job computes what the plain one does."""

import contextlib
import copy
import io
import random
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import mtier
from mtier.training.fitting import _planner, _value
from mtier.training.fitting._profile import Plan, Schedule
from tests.training import support
from tests.training.support import assert_same, native_write

STEPS = 4
WIDE = 160  # so that a weight is watched, and not copied


class Plans:
    """Stands for the planner. It drops that part of all it can, and sends much of the rest."""

    def __init__(self, monkeypatch):
        self.part, self.seed = 1, 0
        #: The names of the functions that backward has run again.
        self.rerun = []
        rerun = _value.Operation.rerun

        def noting(operation, inputs):
            self.rerun.append(operation.name)
            return rerun(operation, inputs)

        monkeypatch.setattr(_planner, "plan", self.plan)
        monkeypatch.setattr(_value.Operation, "rerun", noting)

    def plan(self, profile, state, budget, link):
        chance = random.Random(self.seed)
        dropped, sends, loads = set(), {}, {}
        for number, value in enumerate(profile.values):
            if value.operation is not None and chance.random() < self.part:
                dropped.add(number)
            elif value.size and chance.random() < 0.7:
                sends.setdefault(value.released, []).append(number)
                loads.setdefault(chance.randrange(len(profile.events)), []).append(number)
        schedule = Schedule(frozenset(dropped), sends, loads)
        return _planner._complete(profile, Plan(schedule, 1 << 40, 0, [0] * len(profile.events)))


@pytest.fixture
def plans(ram, monkeypatch):
    return Plans(monkeypatch)


def fit(model):
    fitted = mtier.fit(model, bank_id="ram")
    fitted._job.values.least_bytes = 256
    return fitted


class Wrapped(nn.Module):
    """Two layers, and a function of them that a test gives."""

    def __init__(self, between):
        super().__init__()
        self.first, self.last = nn.Linear(WIDE, WIDE), nn.Linear(WIDE, WIDE)
        self.norm = nn.BatchNorm1d(WIDE)
        self.register_buffer("table", torch.randn(32, WIDE))
        self.between = between
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return self.last(self.between(self, self.first(x)).tanh()).sin().square().mean()


def run(make, device, prepare, step=None):
    """All that a few steps leave behind."""
    torch.manual_seed(0)
    model = make().to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    prepare(model)
    seen = []
    for _ in range(STEPS):
        x = torch.randn(32, WIDE, device=device)
        loss = step(model, x) if step else model(x)
        if loss.requires_grad:
            loss.backward()
        seen.append([loss.detach(), *(p.grad for p in model.parameters())])
        optimizer.step()
        optimizer.zero_grad()
    return seen, model.state_dict(), getattr(model, "calls", 0), torch.rand(4, device=device)


def compare(make, device, step=None):
    assert_same(run(make, device, fit, step), run(make, device, id, step))


class WritesUnseen(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        native_write(x, lambda data: data.mul_(3))
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return 3 * gradient


def through_data(_, x):
    y = x * 2
    early = y + 1
    y.data.clamp_(-0.5, 0.5)
    return early.sin() + y.cos()


def saved_then_written(_, x):
    y = (x * 2).exp()
    early = (y + 1).sin()
    y.data.mul_(0.5)
    return early + y


def buffer_written_later(model, x):
    y = (x + model.table).sin()
    model.table.add_(1)
    return y


def buffer_written_in_a_late_step(model, x):
    y = (x + model.table).sin()
    if model.calls == STEPS:
        model.table.zero_()
    return y


def script_writes(_, x):
    y = x * 2
    early = (y + 1).sin()
    torch.jit.CompilationUnit("def f(x):\n    x.mul_(3.0)\n").f(y)
    return early + y.cos()


def other_autocast(model, x):
    with torch.autocast(x.device.type, torch.bfloat16):
        y = functional.gelu(model.first(x))
        with torch.autocast(x.device.type, enabled=False):
            return model.first(y.float()).relu()


def with_out(_, x):
    scale = x.detach() * 2
    early = (x + scale).sin()
    torch.mul(scale, 3, out=scale)
    return early * scale


def own_generator(_, x):
    generator = torch.Generator(x.device).manual_seed(7)
    return (x * torch.empty_like(x).bernoulli_(0.5, generator=generator)).sin()


def inner_gradient(model, x):
    y = model.first(x.sin()).tanh()
    return y + torch.autograd.grad(y.square().sum(), x, create_graph=True)[0]


def attention(_, x):
    q = x.view(2, 2, 16, -1)
    return functional.scaled_dot_product_attention(q, q * 2, q.sin(), dropout_p=0.2).view_as(x)


BETWEEN = {
    "dropout": lambda _, x: functional.dropout(functional.dropout(x, 0.3).sin(), 0.2, inplace=True),
    "running statistics": lambda model, x: model.norm(model.norm(x).relu()),
    "in place": lambda model, x: functional.relu(model.norm(x).add_(x), inplace=True),
    "in place on a part": lambda _, x: (y := x * 2, y[:, ::2].mul_(3), y.sin())[-1],
    "an item set": lambda _, x: (y := x * 2, z := (y + 1).sin(), y.__setitem__(0, 1), y * z)[-1],
    "views": lambda _, x: (x.T[1:].sin().T.contiguous().sum(1, True) * x.flip(0)).cos(),
    "a custom function": lambda _, x: (y := x * 2, (y + 1).sin() + WritesUnseen.apply(y).cos())[-1],
    "a branch": lambda model, x: (x * 2).sin() if model.calls % 3 else (x + 1).exp().cos(),
    "a discarded branch": lambda model, x: (model.first(x).exp(), x.sin())[-1],
    "checkpointing": lambda model, x: checkpoint(model.norm, x * 2, use_reentrant=False).sin(),
    "reentrant checkpointing": lambda model, x: checkpoint(model.first, x * 2, use_reentrant=True),
    **{
        each.__name__.replace("_", " "): each
        for each in (
            *(through_data, saved_then_written, buffer_written_later, script_writes, with_out),
            *(buffer_written_in_a_late_step, other_autocast, own_generator, inner_gradient),
            attention,
        )
    },
}


@pytest.mark.parametrize("name", BETWEEN)
def test_recomputing_disturbs_nothing(plans, device, name):
    for plans.part, plans.seed in ((1, 0), (0.6, 1)):
        compare(lambda: Wrapped(BETWEEN[name]), device)
    assert plans.rerun


@pytest.mark.parametrize(
    ("name", "functions"),
    [
        ("dropout", {"dropout"}),
        ("in place", {"batch_norm", "add", "relu"}),
        ("attention", {"scaled_dot_product_attention"}),
        ("other autocast", {"linear", "gelu"}),
    ],
)
def test_random_stateful_and_in_place_functions_are_recomputed(plans, device, name, functions):
    run(lambda: Wrapped(BETWEEN[name]), device, fit)
    assert functions <= set(plans.rerun)


def twice(model, x):
    loss = model(x)
    loss.backward(retain_graph=True)
    return loss * 2


def penalised(model, x):
    loss = model(x.requires_grad_())
    return loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()


def input_reused(model, x):
    return model.norm(x).sum() + model(x + 1)


def weights_changed_before_backward(model, x):
    loss = model(x)
    model.first.weight.data.mul_(0.5)
    model.first.bias.data.add_(1)
    return loss


def backward_under_autocast(model, x):
    with torch.autocast(x.device.type, torch.bfloat16):
        model(x)
        with torch.no_grad():
            model.first.weight.mul_(0.5)  # autocast goes on with the cast that it has
        (loss := model(x)).backward()
    return loss.detach()


def with_other_kernels(model, x):
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return model(x)


def overlapping(model, x):
    early = model(x)
    model(x * 2).backward()
    return early + model(x * 3)


def evaluated_between(model, x):
    loss = model(x)
    with torch.inference_mode():
        model(x)
    return loss


def under_other_hooks(model, x):
    return checkpoint(model, x, use_reentrant=False)


@pytest.mark.parametrize(
    "step",
    [
        *(twice, penalised, input_reused, weights_changed_before_backward, backward_under_autocast),
        *(with_other_kernels, overlapping, evaluated_between, under_other_hooks),
    ],
)
def test_loops_of_any_shape(plans, device, step):
    compare(lambda: Wrapped(lambda _, x: functional.gelu(x * 2)), device, step)


@pytest.mark.parametrize("seed", range(3))
def test_a_transformer_under_any_plan(plans, device, seed):
    plans.part, plans.seed = 0.7, seed

    def train(prepare):
        model = support.transformer(device, reentrant=[None, True, False][seed])
        optimizer = torch.optim.AdamW(model.parameters())
        prepare(model)
        autocast = torch.autocast(device.type, torch.bfloat16, enabled=seed == 0)
        return support.train(model, optimizer, range(STEPS), lambda: autocast), model, optimizer

    assert_same(train(fit), train(id))
    assert plans.rerun


LAYERS = {
    "encoder": lambda: nn.TransformerEncoderLayer(WIDE // 4, 4, 64, batch_first=True),
    "pre-norm encoder": lambda: nn.TransformerEncoderLayer(WIDE // 4, 4, 64, norm_first=True),
    "convolution": lambda: nn.Sequential(nn.Conv1d(8, 8, 3, padding=1), nn.GroupNorm(2, 8)),
    "instance norm": lambda: nn.InstanceNorm1d(8, affine=True, track_running_stats=True),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(*[WIDE // 4] * 2)),
    "pooling": lambda: nn.Sequential(nn.MaxPool1d(3, 1, 1), nn.AvgPool1d(3, 1, 1), nn.RReLU()),
    "dropouts": lambda: nn.Sequential(nn.Dropout1d(), nn.AlphaDropout(), nn.RMSNorm(WIDE // 4)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_pytorchs_own_layers(plans, device, name):
    def make():
        model = Wrapped(lambda model, x: model.layer(x.view(16, 8, -1) * 2).reshape_as(x))
        model.layer = LAYERS[name]()
        return model

    torch.use_deterministic_algorithms(False)  # some have no other kernel, but are exact here
    compare(make, device)
    assert plans.rerun


def test_hooks_run_once(plans, device):
    calls = []

    def prepare(model):
        fit(model)
        model.first.register_forward_hook(lambda _, __, y: calls.append(y.shape) or y.sin())

    run(lambda: Wrapped(lambda _, x: x * 2), device, prepare)
    assert len(calls) == STEPS
    assert "sin" in plans.rerun


def test_a_frozen_transformer_keeps_its_fast_path(plans):
    def make():
        layer = nn.TransformerEncoderLayer(WIDE, 4, 64, batch_first=True)
        model = Wrapped(lambda model, x: x * model.frozen(model.table[None])[0])
        model.frozen = layer.eval().requires_grad_(False)
        return model

    compare(make, torch.device("cpu"))


def test_a_saved_tensor_that_is_changed_raises_as_in_pytorch(plans, device):
    def spoil(model, x):
        y = x.exp()
        return y.mul_(2) if model.calls == STEPS else y

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        run(lambda: Wrapped(spoil), device, fit)


@pytest.mark.parametrize("through", [lambda weight: weight.data, torch.Tensor.detach])
def test_a_weight_changed_unlike_before_is_refused_and_not_used(plans, device, through):
    def gradients(prepare):
        torch.manual_seed(0)
        model, x = Wrapped(lambda _, x: x * 2).to(device), torch.randn(32, WIDE, device=device)
        prepare(model)
        for step in range(5):
            model.zero_grad()
            loss = model(x)
            if step >= 3:
                through(model.first.weight).mul_(0.5)
            refusal = pytest.raises(mtier.MTierError, match="fit cannot recompute linear")
            with refusal if step == 3 and prepare is fit else contextlib.nullcontext():
                loss.backward()
        return [p.grad for p in model.parameters()]

    assert_same(gradients(fit), gradients(id))


def test_a_fitted_model_is_copied_and_saved_as_a_plain_one(plans, device):
    model = support.transformer(device)
    fit(model)
    support.train(model, torch.optim.AdamW(model.parameters()))
    torch.save(model, file := io.BytesIO())
    assert b"mtier" not in file.getvalue()
    fit(twin := copy.deepcopy(model))
    assert_same(twin, model)


def test_nothing_outlives_its_graph_or_its_model(plans, device):
    plans.part = 0.5
    model = support.transformer(device)
    job = weakref.ref(fit(model)._job)
    with support.no_collection():
        support.train(model, torch.optim.SGD(model.parameters()))
        assert job().values.stats.offloaded_bytes > 0
        model(support.batch(0, device))
        model.register_forward_hook(lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            model(support.batch(0, device))
        support.until(lambda: not mtier.memory_allocated(), "the bank to be empty")
    del model
    with support.no_collection():
        assert job() is None
