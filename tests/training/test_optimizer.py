"""OffloadOptimizer, beside the optimizer that it wraps."""

import copy
import functools
import io
import resource
import warnings

import pytest
import torch
from torch import optim

import mtier
from mtier.training import _memory, _storage
from mtier.training._paged_tensor import PagedTensor
from tests.harness import MIB
from tests.training.support import assert_same, batch, no_collection, train, transformer

pytestmark = pytest.mark.filterwarnings("error::mtier.MTierWarning")


class Counting(optim.Optimizer):
    """It counts steps wherever others are known to, and makes its state anew each time."""

    def __init__(self, params):
        super().__init__(params, {"count": 0})
        self.count = 0

    @torch.no_grad()
    def step(self, closure=None):
        self.count += 1
        self.state.setdefault("count", torch.zeros(1)).add_(self.count)
        for group in self.param_groups:
            group["count"] += self.state["count"].item()
            for p in group["params"]:
                old = self.state[p].get("sum", 0)
                self.state[p] = {"sum": old + p.grad, "list": [p.grad.sum()], "text": "x"}
                p.sub_(self.state[p]["sum"] / (100 * group["count"]))


class CountingInGroups(optim.Optimizer):
    """As fused optimizers do: an empty group counts no step, and a count may be a tensor."""

    def __init__(self, params):
        params = list(params)
        first, last = {"params": params[:9], "step": 0}, {"params": params[-9:], "step": 0}
        super().__init__([first, {"params": params[9:-9], "step": torch.zeros(1)}, last], {})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            group["step"] += bool(group["params"])
            for p in group["params"]:
                total = self.state[p].setdefault("sum", torch.zeros_like(p)).add_(p.grad)
                p.sub_(total / (100 * float(group["step"])))


_PLAIN = "Adadelta Adafactor Adagrad Adam AdamW Adamax ASGD NAdam RAdam RMSprop Rprop"
KINDS = {
    **{name: getattr(optim, name) for name in _PLAIN.split() if hasattr(optim, name)},
    "SGD": lambda params: optim.SGD(params, 0.1, momentum=0.9),
    "stateless": lambda params: optim.SGD(params, 0.1),
    "foreach": lambda params: optim.AdamW(params, foreach=True, amsgrad=True),
    "fused": lambda params: optim.AdamW(params, fused=True),
    "Muon": lambda params: optim.Muon([p for p in params if p.dim() == 2]),
    "Counting": Counting,
    "CountingInGroups": CountingInGroups,
}
if not hasattr(optim, "Muon"):
    del KINDS["Muon"]


def stepping_whole(optimizer):
    """The same, as a subclass that overrides `step`."""
    step = type(optimizer).step

    class Overriding(type(optimizer)):
        def step(self):
            return step(self)  # not through `super`, which could go by buckets

    optimizer.__class__ = Overriding
    return optimizer


def pair(kind="AdamW", device="cpu", steps=0, whole=False):
    """A plain model and optimizer, and an offloaded one, after the same steps."""
    plain, model = transformer(device), transformer(device)
    baseline, inner = KINDS[kind](plain.parameters()), KINDS[kind](model.parameters())
    optimizer = mtier.OffloadOptimizer(
        stepping_whole(inner) if whole else inner, bucket_bytes="10KiB", per_parameter=not whole
    )
    assert train(model, optimizer, range(steps)) == train(plain, baseline, range(steps))
    return plain, baseline, model, optimizer


def state_bytes(model):
    return 2 * sum(_storage.bytes_of(parameter) for parameter in model.parameters())


def resident(optimizer):
    values = [
        v for own in optimizer.state.values() if isinstance(own, dict) for v in dict.values(own)
    ]
    tensors = [v for v in values if isinstance(v, torch.Tensor) and v.dim()]
    return sum(t.nbytes for t in tensors if not isinstance(t, PagedTensor) or t.paged.is_loaded())


@pytest.mark.parametrize("whole", [False, True], ids=["buckets", "whole"])
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_steps_the_same_with_no_state_resident(ram, device, kind, whole):
    plain, baseline, model, optimizer = pair(kind, device, steps=3, whole=whole)
    assert resident(optimizer) == 0
    assert (mtier.memory_allocated() > 0) == (kind != "stateless")
    assert_same(model, plain)
    assert_same(optimizer, baseline)


@pytest.mark.parametrize(("kind", "threads"), [("AdamW", 3), ("RMSprop", 2), ("fused", 3)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_large_parameter_steps_in_slices(ram, device, monkeypatch, request, kind, threads, dtype):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(threads)
    loads, make = [], _memory.temporary_target
    monkeypatch.setattr(
        _memory, "temporary_target", lambda *args: (loads.append(args[0].size), make(*args))[1]
    )
    start = torch.randn(1009, 331, dtype=dtype, device=device).t()
    ours, theirs = start.clone().requires_grad_(), start.clone().requires_grad_()
    baseline = KINDS[kind]([theirs])
    optimizer = mtier.OffloadOptimizer(KINDS[kind]([ours]), bucket_bytes=start.nbytes // 7)
    for _ in range(3):
        ours.grad = theirs.grad = torch.randn_like(start)
        optimizer.step(), baseline.step()
    assert 0 < max(loads) < start.nbytes / 6
    assert_same([ours, optimizer], [theirs, baseline])


def test_any_bank_will_do_and_dropping_it_frees_the_state(bank, device):
    with no_collection():
        plain, _, model, optimizer = pair(device=device, steps=4)
        assert_same(model, plain)
        assert mtier.memory_allocated() == state_bytes(model)
        assert optimizer.stats.prefetched_bytes == 3 * state_bytes(model)
        del optimizer
        assert mtier.memory_allocated() == 0


def test_a_rate_that_is_a_tensor_stays_that_tensor(ram):
    model, rate = transformer(), torch.tensor(0.5)
    optimizer = mtier.OffloadOptimizer(optim.AdamW(model.parameters(), rate, foreach=False))
    train(model, optimizer)
    assert (
        optimizer.param_groups[0]["lr"] is optimizer.state_dict()["param_groups"][0]["lr"] is rate
    )


def test_master_weights_that_are_found_by_place_are_refused(ram):
    optimizer = optim.SGD([torch.ones(3, requires_grad=True)], 0.1)
    optimizer.param_groups_master = [{"params": [torch.ones(3)]}]
    with pytest.raises(mtier.MTierInvalidArgumentError, match="master weights"):
        mtier.OffloadOptimizer(optimizer)
    optimizer.param_groups_master = [{"params": [None]}]
    assert mtier.OffloadOptimizer(optimizer).optimizer is optimizer


def test_three_buckets_are_resident_and_the_next_is_loading(late):
    weights = [torch.nn.Parameter(torch.ones(MIB // 4)) for _ in range(8)]
    alive, seen = [], []

    class Watching(optim.SGD):
        def step(self):
            (weight,) = self.param_groups[0]["params"]
            own = self.state[weight].setdefault("own", torch.ones_like(weight))
            alive.append(_storage.WeakStorage(own.untyped_storage()))
            seen.append(
                (sum(w.get() is not None for w in alive), optimizer.stats.prefetched_bytes // MIB)
            )

    optimizer = mtier.OffloadOptimizer(Watching(weights), bucket_bytes=MIB, per_parameter=True)
    sum(weights).sum().backward()
    optimizer.step()
    optimizer.step()
    assert max(count for count, _ in seen) <= 2
    assert [read for _, read in seen[8:]] == [2, 3, 4, 5, 6, 7, 8, 8]


def test_groups_frozen_parameters_and_a_scheduler_on_either_object(ram):
    def run(wrap, schedule_inner=False):
        model = transformer()
        model.blocks[0].requires_grad_(False)
        inner = optim.AdamW(model.blocks.named_parameters(), weight_decay=0.1)
        scheduler = optim.lr_scheduler.OneCycleLR(inner, 0.1, 9) if schedule_inner else None
        optimizer = wrap(inner)
        scheduler = scheduler or optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 9)
        for step in range(4):
            train(model, optimizer, [step])
            scheduler.step()
        optimizer.add_param_group({"params": model.embedding.named_parameters(), "lr": 0.5})
        train(model, optimizer, [5, 6])
        return model, optimizer

    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        for schedule_inner in (False, True):
            assert_same(run(mtier.OffloadOptimizer, schedule_inner), run(lambda inner: inner))


def test_the_closure_and_each_hook_run_once(ram):
    _, _, model, optimizer = pair(steps=1)
    calls = []

    def closure():
        calls.append("closure")
        (loss := model(batch(0))).backward()
        return loss

    for owner in (optimizer, optimizer.optimizer):
        owner.register_step_pre_hook(lambda *_: calls.append("pre"))
        owner.register_step_post_hook(lambda *_: calls.append("post"))
    optimizer.register_state_dict_post_hook(lambda *_: calls.append("saved"))
    optimizer.register_load_state_dict_pre_hook(lambda *_: calls.append("loading"))
    from torch.optim.optimizer import register_optimizer_step_post_hook

    with register_optimizer_step_post_hook(lambda *_: calls.append("global")), torch.no_grad():
        assert optimizer.step(closure).dim() == 0
    optimizer.load_state_dict(optimizer.state_dict())
    assert calls == ["pre", "pre", "closure", "post", "post", "global", "saved", "loading"]


def test_state_can_be_read_and_written_in_little_memory(bank, device):
    plain, baseline, model, optimizer = pair(device=device, steps=2)
    for own, theirs in zip(optimizer.state.values(), baseline.state.values()):
        assert_same(dict(own), theirs)
        assert own["exp_avg"].device == theirs["exp_avg"].device
        for state in (own, theirs):
            state["exp_avg"].data.mul_(0.5)
            state["exp_avg_sq"] = state["exp_avg_sq"] * 2
        assert resident(optimizer) < state_bytes(model) / 4
    held = optimizer.state[model.embedding.weight]["exp_avg"]
    view = optimizer.state[model.embedding.weight]["exp_avg_sq"][0]
    assert train(model, optimizer, [2, 3]) == train(plain, baseline, [2, 3])
    theirs = baseline.state[plain.embedding.weight]
    assert_same([held, view, optimizer], [theirs["exp_avg"], theirs["exp_avg_sq"][0], baseline])


def test_a_checkpoint_is_plain_data_that_loads_with_or_without_mtier(bank, device):
    plain, baseline, model, optimizer = pair(device=device, steps=2)
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    assert b"mtier" not in file.getvalue()
    saved = torch.load(io.BytesIO(file.getvalue()))
    assert {own["exp_avg"].device.type for own in saved["state"].values()} == {device.type}
    expected = train(plain, baseline, [2, 3])
    for wrap in (mtier.OffloadOptimizer, lambda inner: inner):
        resumed = copy.deepcopy(model)
        again = wrap(optim.AdamW(resumed.parameters(), lr=7))
        again.load_state_dict(saved)
        assert resident(again) == (0 if wrap is mtier.OffloadOptimizer else state_bytes(model))
        assert train(resumed, again, [2, 3]) == expected
        assert_same(again, baseline)


def test_a_checkpoint_that_does_not_fit_the_groups_changes_nothing(ram):
    _, baseline, model, optimizer = pair(steps=1)
    with pytest.raises(ValueError, match="doesn't match"):
        optimizer.load_state_dict(optim.AdamW(model.blocks.parameters()).state_dict())
    assert_same(optimizer, baseline)


def test_wrapping_late_and_copying_keep_the_state(ram):
    plain, model = transformer(), transformer()
    baseline, inner = optim.AdamW(plain.parameters()), optim.AdamW(model.parameters())
    train(plain, baseline), train(model, inner)
    optimizer = mtier.OffloadOptimizer(inner)
    assert resident(optimizer) == 0
    twin = copy.deepcopy((model, optimizer))
    expected = train(plain, baseline, [4])
    assert train(*twin, [4]) == train(model, inner, [4]) == expected
    assert_same([twin[1], optimizer], [baseline, baseline])


def test_an_error_in_the_step_loses_no_state(bank):
    plain, baseline, model, optimizer = pair(steps=2)
    for each, own in ((plain, baseline), (model, optimizer)):
        each(batch(0)).backward()
        weight = each.blocks[1].up.weight
        weight.grad = weight.grad.to_sparse()
        with pytest.raises(RuntimeError, match="sparse"):
            own.step()
    stepped = [own["step"] == 3 for own in optimizer.state.values()]
    assert 0 < sum(stepped) < len(stepped)
    for done, own, theirs in zip(stepped, optimizer.state.values(), baseline.state.values()):
        assert done or assert_same(dict(own), theirs) is None


@pytest.mark.parametrize("trouble", ["full", "failing"])
def test_state_that_a_bank_refuses_stays_with_one_warning(connect, disk, trouble):
    connect(disk)
    plain, baseline, model, optimizer = pair(steps=1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if trouble == "full":
        mtier.memory.set_memory_limit(state_bytes(model) // 2)
    else:
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        with pytest.warns(mtier.MTierWarning, match="stays resident") as caught:
            train(model, optimizer, [1, 2])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (len(caught), resident(optimizer) > 0) == (1, True)
    mtier.memory.set_memory_limit(mtier.memory.NO_LIMIT)
    train(model, optimizer, [3]), train(plain, baseline, [1, 2, 3])
    assert resident(optimizer) == 0
    assert_same([model, optimizer], [plain, baseline])


def test_what_is_no_plain_optimizer_is_refused(ram):
    parameters = list(transformer().parameters())
    wrapped = mtier.OffloadOptimizer(optim.AdamW(parameters))
    for bad in (parameters, wrapped, wrapped.optimizer):
        with pytest.raises(mtier.MTierInvalidArgumentError):
            mtier.OffloadOptimizer(bad)
    with pytest.raises(mtier.MTierNotFoundError):
        mtier.OffloadOptimizer(optim.AdamW(parameters), "nvme")


def test_state_read_in_inference_mode_still_steps(ram):
    plain, baseline, model, optimizer = pair(steps=1)
    with torch.inference_mode():
        assert all(own["exp_avg"].norm() > 0 for own in optimizer.state.values())
    assert train(model, optimizer) == train(plain, baseline)


def test_a_setting_made_on_the_wrapper_reaches_the_optimizer(ram):
    _, _, _, optimizer = pair("Counting")
    optimizer.count = 5
    assert optimizer.optimizer.count == 5


def test_large_state_goes_through_pages_of_its_own(connect, disk):
    connect(disk)
    weights = [torch.nn.Parameter(torch.ones(1025, 777).t()) for _ in "ab"]
    optimizers = [optim.AdamW(weights[:1]), mtier.OffloadOptimizer(optim.AdamW(weights[1:]))]
    for _ in range(3):
        weights[0].grad = weights[1].grad = torch.randn_like(weights[0])
        for optimizer in optimizers:
            optimizer.step()
    assert resident(optimizers[1]) == 0
    assert_same(*zip(weights, optimizers))
