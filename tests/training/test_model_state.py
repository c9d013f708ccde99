"""How fit keeps weights, gradients and optimizer state within a limit."""

import copy
import gc
import io
import math
import weakref

import pytest
import torch
from torch import nn, optim

import mtier
from mtier.training._paged_tensor import PagedTensor, storages_in
from mtier.training.fitting._model_state import ModelState
from tests.harness import MIB
from tests.python import gpus
from tests.training.support import assert_same, batch, train, transformer
from tests.training.test_gpu_memory import captured
from tests.training.test_trainable_weights import fine_tune

pytestmark = pytest.mark.filterwarnings("error::mtier.MTierWarning")


class Unknown(optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {})

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            loss = closure and closure()
        for p in self.param_groups[0]["params"]:
            if not self.state[p]:
                self.state[p]["sum"] = torch.zeros_like(p)
            p.sub_(self.state[p]["sum"].add_(p.grad), alpha=1e-3)
        return loss


@pytest.fixture
def keep(ram):
    def make(model, limit, room=math.inf):
        state = ModelState(next(model.parameters()).device, None, lambda: room)
        state.add(model)
        state.limit(limit)
        return state

    return make


def in_memory(model, optimizer):
    """What `held` should say."""
    matrices = [t for p in model.parameters() if p.dim() > 1 for t in (p, p.grad) if t is not None]
    state = [t for own in optimizer.state.values() for t in dict.values(own) if t.dim()]
    ordinary = sum(t.nbytes for t in matrices + state if not isinstance(t, PagedTensor))
    return ordinary + sum(each.size for each in storages_in(matrices + state) if each.is_loaded())


def test_with_room_for_everything_nothing_is_touched(keep, device):
    model = transformer(device)
    addresses = [p.data_ptr() for p in model.parameters()]
    state, optimizer = keep(model, math.inf), optim.AdamW(model.parameters())
    train(model, optimizer, [0])
    state.limit(sum(state.sizes()))
    train(model, optimizer, [1])
    assert [p.data_ptr() for p in model.parameters()] == addresses
    assert {type(own) for own in optimizer.state.values()} == {dict}
    assert state.sizes().optimizer == 2 * sum(p.nbytes for p in model.parameters())
    assert state.missing() == state.sizes().gradients == state.sizes().weights
    assert mtier.memory_allocated() == 0


@pytest.mark.parametrize("kind", [optim.AdamW, Unknown])
def test_the_limit_holds_as_it_falls_and_rises(keep, device, kind):
    plain, model = transformer(device), transformer(device)
    baseline, optimizer = kind(plain.parameters()), kind(model.parameters())
    train(plain, baseline, [0]), train(model, optimizer, [0])
    state, seen = keep(model, math.inf), []
    for parameter in model.parameters():
        parameter.register_hook(lambda _: seen.append((state.held(), in_memory(model, optimizer))))
    weights, _, moments = state.sizes()
    for step, limit in enumerate([2.5 * weights, state.least(), 0.7 * weights, 1.6 * weights]):
        state.limit(limit), seen.clear()
        assert any(isinstance(p, PagedTensor) for p in model.parameters()) == (limit < weights)
        assert train(model, optimizer, [step]) == train(plain, baseline, [step])
        assert all(held == real <= limit for held, real in seen)
        assert max(seen)[0] >= limit / 2
    state.limit(math.inf)
    assert state.held() == weights + moments
    assert mtier.memory_allocated() == 0
    assert_same([model, optimizer], [plain, baseline])


@pytest.mark.parametrize("part", [0.2, 0.7])
def test_accumulating_scaling_and_clipping_are_the_same(keep, device, part):
    plain, model = transformer(device, layers=2), transformer(device, layers=2)
    limit = 3 * part * sum(p.nbytes for p in model.parameters())
    state = keep(model, limit, room=limit / 2)
    baseline, optimizer = optim.AdamW(plain.parameters()), optim.AdamW(model.parameters())
    optim.lr_scheduler.StepLR(optimizer, 1), optim.lr_scheduler.StepLR(baseline, 1)
    assert fine_tune(model, optimizer, scaled=True) == fine_tune(plain, baseline, scaled=True)
    assert state.held() == in_memory(model, optimizer) <= limit
    state.remove()
    assert {type(own) for own in optimizer.state.values()} == {dict}
    assert mtier.memory_allocated() == 0
    assert_same([model, optimizer], [plain, baseline])


@pytest.mark.parametrize("kind", [optim.AdamW, Unknown, optim.LBFGS])
def test_a_closure_may_change_the_limit(keep, kind):
    plain, model = transformer(layers=1).eval(), transformer(layers=1).eval()
    state, results = keep(model, math.inf, room=200_000), []
    for each in (plain, model):
        optimizer = kind(each.parameters(), **({"max_iter": 2} if kind is optim.LBFGS else {}))

        def closure(each=each, optimizer=optimizer):
            state.limit(state.least() if each is model else math.inf)
            optimizer.zero_grad()
            (loss := each(batch(0))).backward()
            return loss

        results.append([optimizer.step(closure=closure).item() for _ in range(2)])
    assert results[0] == results[1]
    assert mtier.memory_allocated() > state.sizes().weights
    assert_same(model, plain)


def test_a_closure_may_fit_the_model(keep):
    model, other = transformer(layers=1), keep(nn.Linear(2, 2), math.inf)
    optimizer, made = optim.NAdam(model.parameters()), []

    def closure():
        made.append(keep(model, 0))
        model(batch(0)).backward()

    optimizer.step(closure)
    assert made[0].sizes().optimizer > made[0].held() == 0
    made[0].remove(), other.remove()
    optimizer.step()
    assert {type(own) for own in optimizer.state.values()} == {dict}


def test_an_offload_optimizer_keeps_its_own_state(keep):
    plain, model = transformer(layers=1), transformer(layers=1)
    baseline, inner = optim.AdamW(plain.parameters()), optim.AdamW(model.parameters())
    state = keep(model, math.inf)
    train(plain, baseline, [0]), train(model, inner, [0])
    optimizer = mtier.OffloadOptimizer(inner)
    state.limit(0)
    assert train(model, optimizer, [1]) == train(plain, baseline, [1])
    state.remove()
    assert state.sizes().optimizer == 0
    assert mtier.memory_allocated() == 2 * sum(p.nbytes for p in model.parameters())
    assert_same([model, optimizer], [plain, baseline])


def test_a_parked_model_leaves_its_room_to_another(keep, device):
    plain, model, other = (transformer(device, layers=1) for _ in "abc")
    baseline, optimizer = optim.AdamW(plain.parameters()), optim.AdamW(model.parameters())
    state = keep(model, math.inf)
    state.add(other)
    state.limit(limit := state.sizes().weights)
    train(plain, baseline, [0]), train(model, optimizer, [0])
    with mtier.park(model, optimizer):
        state.limit(limit)
        other(batch(0, device)).backward()
    state.limit(limit)
    assert train(model, optimizer, [1]) == train(plain, baseline, [1])
    assert state.held() <= limit
    assert_same([model, optimizer], [plain, baseline])


def test_a_checkpoint_is_saved_and_loaded_within_the_limit(keep, device):
    plain, model = transformer(device, layers=1), transformer(device, layers=1)
    baseline, state = optim.AdamW(plain.parameters()), keep(model, 0)
    train(plain, baseline, [0])
    optimizer = optim.AdamW(model.parameters())
    model.load_state_dict(plain.state_dict())
    optimizer.load_state_dict(copy.deepcopy(baseline.state_dict()))
    assert in_memory(model, optimizer) <= state.least()
    assert train(model, optimizer, [1]) == train(plain, baseline, [1])
    torch.save([model.state_dict(), optimizer.state_dict()], file := io.BytesIO())
    assert state.held() == 0
    assert b"mtier" not in file.getvalue()
    assert_same(
        torch.load(io.BytesIO(file.getvalue())), [plain.state_dict(), baseline.state_dict()]
    )


def test_shedding_in_backward_moves_state_and_then_gradients(keep, device):
    plain, model = transformer(device), transformer(device)
    baseline, optimizer = optim.AdamW(plain.parameters()), optim.AdamW(model.parameters())
    state, shed = keep(model, math.inf), []
    train(plain, baseline, [0]), train(model, optimizer, [0])
    size = state.sizes().optimizer + state.sizes().gradients // 4
    model.blocks[0].out.weight.register_hook(lambda _: shed.append(state.shed(size)))
    assert train(model, optimizer, [1]) == train(plain, baseline, [1])
    assert shed[0] >= size
    assert_same([model, optimizer], [plain, baseline])


def test_new_parameters_are_noticed_and_nothing_is_kept_alive(keep):
    model = transformer(layers=1)
    state = keep(model, 0)
    before, model.extra = state.sizes(), nn.Linear(64, 64).requires_grad_(False)
    state.limit(0)
    assert state.sizes() == (before.weights + 64 * 64 * 4, before.gradients, 0)
    train(model, optimizer := optim.AdamW(model.parameters()), [0])
    references = weakref.ref(model), weakref.ref(optimizer)
    del model, optimizer
    gc.collect()
    assert [each() for each in references] == [None, None]
    assert mtier.memory_allocated() == 0
    state.limit(0)
    assert sum(state.sizes()) == state.held() == 0


@pytest.mark.parametrize("frozen", [False, True])
def test_the_limit_may_change_while_a_graph_waits_for_backward(keep, device, frozen):
    torch.manual_seed(0)
    plain = nn.Sequential(*(nn.Conv1d(8, 8, 1) for _ in range(6))).to(device)
    model = copy.deepcopy(plain)
    state = keep(model, math.inf)
    for each in (plain, model):
        with torch.no_grad():
            each[2].weight.requires_grad_(not frozen).mul_(2)  # so that it has a version
        for limits in ((math.inf, 0), (0, math.inf)):
            state.limit(limits[0])
            with mtier.offload_activations():
                loss = each(torch.ones(1, 8, 4, device=device)).sum()
            state.limit(limits[1])
            loss.backward()
    assert_same(*([p.grad for p in each.parameters()] for each in (model, plain)))


@pytest.mark.gpu
def test_nothing_moves_while_a_cuda_graph_may_use_it(keep):
    model, x = layers().cuda(), torch.ones(256, device="cuda")
    state, graph = keep(model, math.inf), captured(lambda: model(x))
    with pytest.raises(mtier.MTierInvalidArgumentError, match="captured CUDA graph"):
        state.limit(1.5 * state.sizes().weights)
    graph.reset()


@pytest.mark.gpu
def test_weights_that_cannot_come_back_are_a_clear_error(keep):
    model, x = nn.Linear(4096, 2048, device="cuda"), torch.ones(4096, device="cuda")
    expected, state = model(x).detach(), keep(model, math.inf)
    state.add(other := copy.deepcopy(model))
    state.limit(0)
    with gpus.room_for(48 * MIB), pytest.raises(mtier.MTierOutOfMemoryError, match="come back"):
        state.remove()
    state.remove()
    assert_same([model(x), other(x)], [expected, expected])


def layers():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(256, 256) for _ in range(32)))


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "part"), [(optim.AdamW, 8), (optim.AdamW, 1.5), (Unknown, 4)])
def test_a_job_of_many_times_the_budget_fits_from_its_first_step(ram, kind, part):
    def run(model):
        optimizer, x = kind(model.parameters()), torch.ones(4, 256, device="cuda")
        for _ in range(3):
            model(x).square().sum().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step(), optimizer.zero_grad()
        return optimizer

    plain, model = layers().cuda(), layers()
    baseline = run(plain)
    gc.collect(), torch.cuda.synchronize(), torch.cuda.reset_peak_memory_stats()
    budget = torch.cuda.memory_allocated() + int(32 * MIB / part)
    mtier.fit(model, budget, device="cuda")
    optimizer = run(model)
    assert torch.cuda.max_memory_allocated() <= budget
    assert_same([model, optimizer], [plain, baseline])
