"""offload_weights(trainable=True), beside plain training."""

import contextlib
import copy
import io

import pytest
import torch
from torch import nn, optim

import mtier
from mtier.training._paged_tensor import PagedTensor, storages_in
from tests.training.support import assert_same, batch, no_collection, train, transformer

pytestmark = pytest.mark.filterwarnings("error::mtier.MTierWarning")


def resident(model):
    """The bytes of streamed weights and gradients that are in memory."""
    tensors = [each for p in model.parameters() for each in (p, p.grad)]
    return sum(paged.size for paged in storages_in(tensors) if paged.is_loaded())


def gradients(model):
    return [p.grad.clone() for p in model.parameters()]


def fine_tune(model, optimizer, *, scaled=False, set_to_none=True):
    device, seen = model.scale.device, []
    # The first step overflows, and is skipped.
    scaler = torch.GradScaler(device.type, 2.0**20, backoff_factor=2.0**-12, enabled=scaled)
    for step in range(3):
        torch.manual_seed(step)
        for part in range(2):
            with torch.autocast(device.type, torch.float16, enabled=scaled):
                loss = model(batch(2 * step + part, device))
            scaler.scale(loss).backward()
        if step != 1:
            scaler.unscale_(optimizer)
            seen.append(nn.utils.clip_grad_norm_(model.parameters(), 0.1).nan_to_num().item())
        scaler.step(optimizer), scaler.update()
        optimizer.zero_grad(set_to_none)
        seen += [loss.item(), scaler.get_scale()]
    return seen


@pytest.mark.parametrize(
    ("offloaded", "kernel", "options"),
    [
        (True, {}, {}),
        (True, {"fused": True}, {"scaled": True, "set_to_none": False}),
        (False, {"foreach": True}, {"scaled": True}),
        (False, {}, {"set_to_none": False}),
    ],
)
def test_accumulating_scaling_and_clipping_are_the_same(ram, device, offloaded, kernel, options):
    plain, model = transformer(device, layers=2), transformer(device, layers=2)
    baseline, optimizer = (optim.AdamW(each.parameters(), **kernel) for each in (plain, model))
    mtier.offload_weights(model, trainable=True)
    if offloaded:
        optimizer = mtier.OffloadOptimizer(optimizer, bucket_bytes="10KiB")
    assert fine_tune(model, optimizer, **options) == fine_tune(plain, baseline, **options)
    assert_same([model, optimizer], [plain, baseline])


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_gradients_leave_as_backward_makes_them(late, device, reentrant):
    plain, model = (transformer(device, layers=8, reentrant=reentrant) for _ in "ab")
    weights, most = mtier.offload_weights(model, trainable=True), []
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(lambda _: most.append(resident(model)))
    for each in (plain, model):
        torch.manual_seed(0)
        each(batch(0, device)).backward()
    assert 0 < max(most) <= weights.size / 2
    assert_same(gradients(model), gradients(plain))


def test_a_checkpoint_resumes_and_restore_keeps_the_gradients(bank):
    plain, model = transformer(layers=1), transformer(layers=1)
    weights = mtier.offload_weights(model, trainable=True)
    train(plain, optim.SGD(plain.parameters(), 0.1), [0])
    model.load_state_dict(plain.state_dict())
    optimizer = mtier.OffloadOptimizer(optim.SGD(model.parameters(), 0.1), bucket_bytes="4KiB")
    assert train(model, optimizer, [1]) == train(plain, optim.SGD(plain.parameters(), 0.1), [1])
    assert resident(model) == 0
    torch.save(model.state_dict(), file := io.BytesIO())
    assert_same(torch.load(io.BytesIO(file.getvalue())), plain.state_dict())
    assert_same(copy.deepcopy(model), plain)
    for each in (plain, model):
        torch.manual_seed(0)
        each(batch(0)).backward()
    weights.restore()
    assert not any(isinstance(t, PagedTensor) for p in model.parameters() for t in (p, p.grad))
    assert_same(gradients(model), gradients(plain))


@pytest.mark.parametrize("restores", [False, True])
def test_a_graph_from_before_the_weights_moved_still_gives_their_gradients(ram, device, restores):
    plain, model, calls = transformer(device).eval(), transformer(device).eval(), []
    model.embedding.weight.register_hook(lambda _: calls.append("before"))
    model.embedding.weight.register_post_accumulate_grad_hook(lambda _: calls.append("after"))
    weights = mtier.offload_weights(model, trainable=True) if restores else None
    loss = model(batch(0, device))
    with contextlib.nullcontext() if restores else pytest.warns(mtier.MTierWarning, match="views"):
        weights.restore() if restores else mtier.offload_weights(model, trainable=True)
    loss.backward(), plain(batch(0, device)).backward()
    assert_same(gradients(model), gradients(plain))
    assert calls == ["before", "after"]


def test_a_weight_whose_accumulator_a_library_holds_is_refused(ram):
    model = transformer(layers=1)
    model(batch(0)).backward()
    held = torch.autograd.graph.get_gradient_edge(model.blocks[0].up.weight).node
    with pytest.raises(mtier.MTierInvalidArgumentError, match=r"'blocks.0.up.weight' cannot move"):
        mtier.offload_weights(model, trainable=True)
    assert mtier.memory_allocated() == 0
    del held
    weights = mtier.offload_weights(model, trainable=True)
    _held = torch.autograd.graph.get_gradient_edge(model.embedding.weight).node
    with pytest.raises(mtier.MTierInvalidArgumentError, match="gradient accumulator"):
        weights.restore()


def test_training_from_a_share_leaves_the_share_as_it_was(ram):
    plain, model = transformer(layers=1), transformer(layers=1)
    mtier.publish("start", plain)
    mtier.offload_weights(model, share="start", trainable=True)
    for each in (plain, model):
        train(each, optim.SGD(each.parameters(), 0.1))
    assert_same(model, plain)
    assert_same(mtier.attach("start")["embedding.weight"], transformer().embedding.weight)


def test_the_banks_room_goes_with_the_model(ram):
    with no_collection():
        model = transformer(layers=1)
        size = mtier.offload_weights(model, trainable=True).size
        model(batch(0)).backward()
        assert mtier.memory_allocated() > size
        model.zero_grad()
        assert mtier.memory_allocated() == size
        del model
        assert mtier.memory_allocated() == 0
