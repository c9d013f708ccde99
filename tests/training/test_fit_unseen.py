"""Writes and transforms that the recorder does not see as plain functions."""

import threading

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.dlpack import to_dlpack
from torch.utils.flop_counter import FlopCounterMode

import mtier
from tests.training.support import assert_same, native_write
from tests.training.test_fit_results import WIDE, Wrapped, compare, fit, plans, run  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop", "ignore:`torch.jit")


def renormalized(model, x):
    early = (x - model.norm.running_mean).sin()
    return model.norm(x).cos() + early


def jacobian(model, x):
    return torch.vmap(torch.func.grad(lambda row: model.first(row).sin().sum()))(x * 2).sin()


def mapped(_, x):
    y = x * 2
    drop = torch.vmap(lambda row: functional.dropout(y[0]).sin() * row, randomness="different")
    return drop(y).sin()


def binarized(_, x):
    y = (x * 2).tanh()  # this goes on with the old data, and the sine with the new
    early = y.sin()
    y.data = y.data.sign()
    return early + y.cos()


def written_between_casts(model, x):
    with torch.autocast(x.device.type, torch.bfloat16):
        early = model.first(x)
        model.first.bias.detach().add_(1)
        return (early + model.first(x * 2)).float().sin()


@pytest.mark.parametrize(
    "between", [renormalized, jacobian, mapped, binarized, written_between_casts]
)
def test_within_the_model(plans, device, between):  # noqa: F811
    compare(lambda: Wrapped(between), device)
    assert plans.rerun


def result_written(write):
    def between(_, x):
        y = x * 2
        native_write(y, write)
        return y.sin()

    return between


def input_written_and_dropped(_, x):
    y = x[:, torch.arange(WIDE, device=x.device)]
    early = y + 1
    native_write(y, torch.Tensor.zero_)
    del y
    return early.sin()


def written_natively_and_then_openly(_, x):
    y = x * 2
    native_write(y, torch.Tensor.neg_)
    return y.mul_(2).sin()


def written_through_a_capsule(_, x):
    y = x * 2
    torch.from_dlpack(to_dlpack(y.detach())).mul_(3)
    return y.sin()


def swap_two(y):
    words = y.view(torch.int64).flatten()
    words[[1, 2]] = words[[2, 1]]


def doubles_negated(_, x):
    y = x[:, :122].double() * 2  # an even number of sign bits adds up to nothing
    native_write(y, torch.Tensor.neg_)
    return x * y.sin().sum().float()


def written_after_an_inner_backward(_, x):
    y = x * 2
    torch.autograd.grad((x * 3).sin().sum(), x)
    native_write(y, torch.Tensor.neg_)
    return y.sin()


def weight_written(model, x):
    native_write(model.first.weight, torch.Tensor.neg_)
    return x.sin()


@pytest.mark.parametrize(
    "between",
    [
        *(doubles_negated, weight_written, written_after_an_inner_backward),
        result_written(swap_two),
        result_written(torch.Tensor.neg_),
        result_written(lambda y: y[-1, -1].zero_()),
        result_written(lambda y: y.copy_(y.flip(0))),
        *(input_written_and_dropped, written_natively_and_then_openly, written_through_a_capsule),
    ],
)
def test_a_write_that_nothing_announces(plans, device, between):  # noqa: F811
    compare(lambda: Wrapped(between), device)
    assert plans.rerun


def clipped_between_two_passes(model, x):
    loss = model(x)
    model(x * 2).backward()
    model.first.weight.data.clamp_(-0.01, 0.01)
    return loss


def input_changed(model, x):
    loss = model(x)
    x.data.mul_(0.5)
    return loss


def input_replaced(model, x):
    loss = model(x)
    x.data = x.data * 0.5
    return loss


def written_through_an_earlier_alias(model, x):
    data = model.first.weight.data
    loss = model(x)
    data.mul_(0.5)
    return loss


def written_through_numpy(model, x):
    loss = model(x)
    model.first.weight.detach().cpu().numpy()[:] *= 0.5
    return loss


def weight_written_natively(model, x):
    loss = model(x)
    native_write(model.first.weight, torch.Tensor.neg_)
    return loss


def input_written_natively(model, x):
    loss = model(x)
    native_write(x, torch.Tensor.neg_)
    return loss


def written_natively_in_backward(model, x):
    loss = model(x)
    loss.register_hook(lambda _: native_write(model.first.weight, torch.Tensor.neg_))
    return loss


def stepped_by_a_fused_optimizer(model, x):
    loss = model(x)
    model(x * 2).backward()
    torch.optim.SGD(model.parameters(), lr=1, fused=True).step()
    return loss


def stepped_under_autocast(model, x):
    with torch.autocast(x.device.type, torch.bfloat16):
        model(x).backward()
        torch.optim.SGD(model.parameters(), lr=1).step()
        return model(x)  # with the casts of the old weights


def graph_kept_from_before(model, x):
    model.first.weight.data.mul_(0.9)
    model.kept = model(x)
    model.kept.backward(retain_graph=True)
    return model.kept.detach()


def batched_gradients(model, x):
    loss, weight = model(x), model.first.weight
    rows = torch.ones(2, device=x.device)
    old = torch.autograd.grad(loss, weight, rows, retain_graph=True, is_grads_batched=True)[0]
    new = torch.vmap(lambda row: torch.autograd.grad(model_loss, weight, row)[0])
    model_loss = model(x)
    return model(x) * (old.sum() + new(rows).sum())


def forward_gradient(model, x):
    return torch.func.jvp(
        lambda x: torch.vmap(model, randomness="same")(x).sum(), (x[None],), (x[None],)
    )[1]


def other_kernels_later(model, x):
    with torch.backends.cudnn.flags(enabled=model.calls < 3):
        return model(x)


def traced(model, x):
    return torch.jit.trace(model.first, x)(x).sum() + model(x)


def counted_backward(model, x):
    loss = model(x)
    with FlopCounterMode(display=False):
        loss.backward()
    return loss.detach()


def functional_gradient(model, x):
    weights = dict(model.named_parameters())
    g = torch.func.grad(lambda w: torch.func.functional_call(model, w, (x,)))(weights)
    return model(x) * g["first.bias"].sum().detach()


@pytest.mark.parametrize(
    "step",
    [
        *(clipped_between_two_passes, input_changed, input_replaced),
        *(written_through_an_earlier_alias, written_through_numpy),
        *(weight_written_natively, input_written_natively, written_natively_in_backward),
        *(stepped_by_a_fused_optimizer, stepped_under_autocast, graph_kept_from_before),
        *(batched_gradients, counted_backward, functional_gradient, forward_gradient),
        *(other_kernels_later, traced),
    ],
)
def test_around_the_model(plans, device, step):  # noqa: F811
    compare(lambda: Wrapped(lambda _, x: functional.dropout((x * 2).sin())), device, step)


def test_evaluation_on_another_thread_takes_no_step_away(plans):  # noqa: F811
    entered, ended = threading.Event(), threading.Event()

    def between(_, x):
        if not torch.is_grad_enabled():
            entered.set()
            ended.wait(10)
        return x * 2

    model, x = Wrapped(between), torch.randn(32, WIDE)
    fitted = fit(model)
    (thread := threading.Thread(target=torch.no_grad()(model), args=[x])).start()
    entered.wait(10)
    model(x).backward()
    ended.set()
    thread.join()
    assert fitted.steps == 1


def test_a_lazy_layer(plans, device):  # noqa: F811
    compare(lambda: nn.Sequential(nn.LazyLinear(WIDE), Wrapped(lambda _, x: x * 2)), device)
    assert plans.rerun


def test_no_weight_moves_from_under_a_graph(ram, device):
    def step(model, x):
        loss = model(x)
        if fitted:
            fitted[0]._job.state.limit(0)
        loss.backward(inputs=list(model.parameters()))
        return loss.detach()

    def make():
        return Wrapped(lambda _, x: x * 2)

    fitted = []
    expected = run(make, device, id, step)
    assert_same(run(make, device, lambda model: fitted.append(fit(model)), step), expected)


@pytest.mark.gpu
def test_a_write_through_data_is_seen_once_a_gpus_share_is_attached(plans, connect):  # noqa: F811
    connect("name=ram,kind=host,size=64MiB,reserve=0", "name=spare,kind=gpu,size=16MiB")
    mtier.publish("other", nn.Linear(2, 2), "spare")
    mtier.attach("other", into=nn.Linear(2, 2).cuda())
    compare(lambda: Wrapped(lambda _, x: x * 2), torch.device("cuda"), clipped_between_two_passes)
