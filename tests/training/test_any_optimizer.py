"""OffloadOptimizer with optimizers that are not known to treat each parameter alone."""

import copy
import ctypes
import types

import pytest
import torch
from torch import nn, optim

import mtier
from mtier.training import _optimizer_classes, _storage
from tests.training.support import assert_same, batch, train, transformer
from tests.training.test_optimizer import resident, state_bytes, stepping_whole

pytestmark = pytest.mark.filterwarnings("error::mtier.MTierWarning")


def parameters_of(optimizer):
    return [p for group in optimizer.param_groups for p in group["params"]]


class Clipping(optim.AdamW):
    def step(self, closure=None):
        nn.utils.clip_grad_norm_(parameters_of(self), 0.1)
        return super().step(closure)


class Own(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"distance": 1.0})

    def traces(self):
        for p in parameters_of(self):
            if not self.state[p]:
                self.state[p]["trace"] = torch.zeros_like(p)
            yield p, self.state[p]


class OneRate(Own):
    """Two passes over the state, with a statistic of all of it in between."""

    @torch.no_grad()
    def step(self):
        group = self.param_groups[0]
        for p, own in self.traces():
            group["distance"] += own["trace"].lerp_(p.grad, 0.5).abs().sum().item()
        for p, own in self.traces():
            p.sub_(own["trace"] / group["distance"])


class Gathering(Own):
    """It has all of the state at once, and changes its shape in place."""

    @torch.no_grad()
    def step(self):
        traces = [own["trace"] for _, own in self.traces()]
        torch._foreach_add_(traces, [p.grad for p in parameters_of(self)])
        norm = torch.stack(torch._foreach_norm(traces)).norm()
        for p, trace in zip(parameters_of(self), torch._foreach_div(traces, norm)):
            p.sub_(trace.unsqueeze_(0).squeeze_(0))


class Swapping(Own):
    """Parameters and state take each other's data."""

    @torch.no_grad()
    def step(self):
        for p, own in self.traces():
            p.data, own["trace"].data = own["trace"].add_(p - p.grad / 100).div_(2), p.data


class Sharpness(optim.Optimizer):
    """It wraps another, with which it shares its groups."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.base = optim.AdamW(self.param_groups)
        self.param_groups = self.base.param_groups

    @torch.no_grad()
    def step(self):
        for p in parameters_of(self):
            p.grad.add_(self.state[p].get("last", 0))
            self.state[p]["last"] = p.grad / 2
        self.base.step()


def patched(parameters):
    optimizer = optim.AdamW(parameters)
    optim.lr_scheduler.ConstantLR(optimizer)
    step = optimizer.step
    optimizer.step = lambda: (nn.utils.clip_grad_norm_(parameters_of(optimizer), 0.1), step())
    return optimizer


def patched_then_scheduled(parameters):
    def step(self):
        nn.utils.clip_grad_norm_(parameters_of(self), 0.1)
        optim.AdamW.step(self)

    optimizer = optim.AdamW(parameters)
    optimizer.step = types.MethodType(step, optimizer)
    optim.lr_scheduler.ConstantLR(optimizer)
    return optimizer


class Caching(Own):
    """It keeps the dicts of its state for itself too."""

    def __init__(self, parameters):
        super().__init__(parameters)
        self.cache = {p: self.state.setdefault(p, {"count": 0}) for p in parameters_of(self)}

    @torch.no_grad()
    def step(self):
        for p, own in self.cache.items():
            own["count"] += 1
            p.sub_(own.setdefault("trace", torch.zeros_like(p)).add_(p.grad) / 100)


def both(kind, device="cpu"):
    plain, model = transformer(device), transformer(device)
    optimizer = mtier.OffloadOptimizer(kind(model.parameters()), bucket_bytes="10KiB")
    return plain, kind(plain.parameters()), model, optimizer


@pytest.mark.parametrize(
    "kind",
    [Clipping, OneRate, Gathering, Swapping, Sharpness, Caching, patched, patched_then_scheduled],
)
def test_it_steps_and_resumes_as_it_does_alone(ram, device, kind):
    plain, baseline, model, optimizer = both(kind, device)
    assert train(model, optimizer) == train(plain, baseline)
    assert resident(optimizer) == 0
    assert mtier.memory_allocated() >= state_bytes(model) * (1.5 if kind is Sharpness else 0.5)
    for each in (optimizer, baseline):
        each.load_state_dict(copy.deepcopy(each.state_dict()))
    assert train(model, optimizer, [4]) == train(plain, baseline, [4])
    assert_same([model, optimizer], [plain, baseline])


def test_a_subclass_runs_its_hooks_as_often_as_it_does_alone(ram):
    optim.AdamW([torch.ones(1)])  # from now on that class's step runs them too
    plain, baseline, model, optimizer = both(Clipping)
    calls, step = [], optim.AdamW.step
    for each, own in ((plain, baseline), (model, optimizer)):
        own.register_step_post_hook(lambda *_, own=own: calls.append(own))
        train(each, own, [0])
    assert (calls.count(baseline), calls.count(optimizer), optim.AdamW.step) == (2, 2, step)


def test_only_a_step_that_is_pytorchs_own_is_known():
    class Renamed(optim.AdamW):
        pass

    class Grouping(optim.AdamW):
        def _init_group(self, *args):
            return super()._init_group(*args)

    Renamed([torch.ones(1)])  # which wraps its step
    kinds = [optim.SGD, Renamed, Grouping, Clipping, optim.LBFGS, Own, type("SGD", (Own,), {})]
    assert [_optimizer_classes.is_known(kind, kind.step) for kind in kinds] == [
        True,
        True,
        False,
        False,
        False,
        False,
        False,
    ]


def test_a_closure_may_be_called_many_times(ram):
    def losses(model, optimizer):
        def closure():
            optimizer.zero_grad()
            (loss := model(batch(0))).backward()
            return loss

        return [optimizer.step(closure).item() for _ in range(2)]

    plain, baseline, model, optimizer = both(lambda given: optim.LBFGS(given, max_iter=3))
    assert losses(model.eval(), optimizer) == losses(plain.eval(), baseline)
    assert_same(model, plain)


def test_a_step_may_differentiate_the_gradients(ram):
    class Newton(Own):
        def step(self):
            weights = parameters_of(self)
            bends = torch.autograd.grad(sum(w.grad.square().sum() for w in weights), weights)
            with torch.no_grad():
                for (weight, own), bend in zip(self.traces(), bends):
                    weight.sub_(weight.grad / (1 + own["trace"].add_(bend.abs())))

    plain, baseline, model, optimizer = both(Newton)
    for each, own in ((plain, baseline), (model, optimizer)):
        gradients = torch.autograd.grad(
            each.eval()(batch(0)), parameters_of(own), create_graph=True
        )
        for weight, gradient in zip(parameters_of(own), gradients):
            weight.grad = gradient
        own.step()
    assert_same([model, optimizer], [plain, baseline])


@pytest.mark.parametrize("gathers", [False, True])
def test_state_may_be_written_by_numpy(ram, gathers):
    class Raw(Own):
        def step(self):
            pairs = ((p, own["trace"]) for p, own in self.traces())
            for p, trace in list(pairs) if gathers else pairs:
                trace.numpy()[...] += p.grad.numpy()
                p.data.sub_(trace / 100)

    plain, baseline, model, optimizer = both(Raw)
    assert train(model, optimizer) == train(plain, baseline)
    assert resident(optimizer) == 0
    assert_same(optimizer, baseline)


@pytest.mark.parametrize("gathers", [False, True])
def test_a_table_of_addresses_stays_good(ram, gathers):
    class Native(Own):
        table = None

        def step(self):
            traces = (own["trace"] for _, own in self.traces())
            self.table = self.table or [t.data_ptr() for t in (list(traces) if gathers else traces)]
            for (p, own), address in zip(self.traces(), self.table):
                assert own["trace"].data_ptr() == address
                p.data.sub_(own["trace"] / 100)
                ctypes.memmove(address, p.grad.data_ptr(), p.nbytes)

    plain, baseline, model, optimizer = both(Native)
    with pytest.warns(mtier.MTierWarning, match="address"):
        assert train(model, optimizer) == train(plain, baseline)
    assert "data_ptr" not in vars(torch.Tensor)


@pytest.mark.parametrize("prepare", [lambda inner: inner, stepping_whole], ids=["buckets", "whole"])
def test_sparse_state_steps_and_can_be_read(ram, prepare):
    def momentum(wrap):
        weight = torch.ones(4, 4)
        weight.grad = torch.eye(4).to_sparse()
        optimizer = wrap(prepare(optim.SGD([weight], momentum=0.5)))
        optimizer.step(), optimizer.step()
        return weight, optimizer.state[weight]["momentum_buffer"].to_dense()

    assert_same(momentum(mtier.OffloadOptimizer), momentum(lambda inner: inner))


def test_state_in_shared_memory_stays_there(ram):
    weight = torch.ones(9, requires_grad=True)
    inner = optim.Adagrad([weight])
    inner.share_memory()
    weight.grad = torch.ones(9)
    mtier.OffloadOptimizer(inner).step()
    assert inner.state[weight]["sum"].is_shared()


def test_a_load_sees_the_whole_state_once_in_the_bank(bank, device):
    class Looking(optim.AdamW):
        seen = ()

        def load_state_dict(self, state_dict):
            super().load_state_dict(copy.deepcopy(state_dict))
            for own in (self.state[p] for p in parameters_of(self)):
                own["exp_avg"] = own["exp_avg"].double().float()
            self.seen += ((len(state_dict["state"]), resident(self)),)

    plain, baseline, model, optimizer = both(Looking, device)
    train(plain, baseline)
    model.load_state_dict(plain.state_dict())
    optimizer.load_state_dict(baseline.state_dict())
    [(count, size)] = optimizer.seen
    assert (count, size < state_bytes(model) / 4) == (len(baseline.state), True)
    assert train(model, optimizer) == train(plain, baseline)


class Descending(optim.SGD):
    def step(self):
        super().step()


class FillingLater(Own):
    def step(self):
        for p in parameters_of(self):
            own = self.state.setdefault(p, {})
            p.sub_(own.setdefault("trace", torch.zeros_like(p)).add_(p.grad))


LARGE = {
    "gathering": lambda given: stepping_whole(optim.AdamW(given, foreach=False)),
    "foreach": lambda given: stepping_whole(optim.Adam(given, foreach=True, weight_decay=0.1)),
    "subclass": lambda given: Descending(given, momentum=0.9, weight_decay=0.1),
    "plain dicts": FillingLater,
}


@pytest.mark.gpu
@pytest.mark.parametrize("kind", LARGE)
def test_a_whole_step_fits_where_buckets_do(ram, kind):
    def peak(make, **options):
        weights = [torch.ones(1 << 14, device="cuda") for _ in range(32)]
        for weight in weights:
            weight.grad = torch.ones_like(weight)
        optimizer = mtier.OffloadOptimizer(make(weights), bucket_bytes=weights[0].nbytes, **options)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        optimizer.step(), optimizer.step()
        return (torch.cuda.max_memory_allocated() - before) / _storage.bytes_of(weights[0])

    assert peak(LARGE[kind]) <= peak(LARGE["gathering"], per_parameter=True) <= 8
