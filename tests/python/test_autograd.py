"""Gradients pass through a bank as they do through `.cpu()` and `.cuda()`."""

import weakref

import pytest
import torch

import mtier
from tests.harness import until

TRIPS = {
    "blocking": lambda t: mtier.offload(t).prefetch(),
    "disk": lambda t: mtier.offload(t, "ssd").prefetch(),
    "non_blocking": lambda t: mtier.offload(t, None, True).prefetch(non_blocking=True).wait(),
    "many": lambda t: mtier.prefetch_many(mtier.offload_many([t.detach(), t]))[1],
    "many_non_blocking": lambda t: mtier.prefetch_many(
        mtier.offload_many({"t": t}, non_blocking=True), non_blocking=True
    )["t"].wait(),
    "narrowed": lambda t: mtier.offload(t, dtype=torch.bfloat16).prefetch(),
    "scaled": lambda t: mtier.offload(t, dtype=mtier.scaled_fp8).prefetch(),
    "to_the_cpu": lambda t: mtier.offload(t).prefetch(device="cpu"),
    "copy_from": lambda t: mtier.allocate(t.shape).copy_from(t).prefetch(),
    "view": lambda t: mtier.offload(t).as_tensor(),
}


@pytest.fixture
def leaf(device):
    """Of small whole numbers, which each narrower form keeps."""
    return torch.randint(-4, 4, (6, 4)).float().to(device).requires_grad_()


def gradient(result, leaf):
    weights = torch.arange(float(result.numel())).view(result.shape)
    loss = (result.cpu().square() * weights).sum()
    return torch.autograd.grad(loss, leaf, retain_graph=True)[0].cpu()


@pytest.mark.parametrize("trip", TRIPS)
def test_a_computed_tensor_comes_back_attached(leaf, trip):
    for arrange in (lambda t: t, torch.t, lambda t: t[1:, ::2], lambda t: t[0, 0], lambda t: t[:0]):
        computed = arrange(leaf * 2)
        assert torch.equal(gradient(TRIPS[trip](computed), leaf), gradient(computed, leaf))


def test_each_prefetch_and_part_adds_its_gradient_and_may_be_written(leaf):
    computed = (leaf * 2).t()
    remote = mtier.offload(computed)
    parts = [remote.prefetch(reuse=True).mul_(3)[0], remote[1::2][1].prefetch(), remote.prefetch()]
    expected = computed[0] * 3 + computed[3] + computed
    assert torch.equal(gradient(sum(parts), leaf), gradient(expected, leaf))


def test_what_is_written_over_gets_no_gradient(leaf):
    remote, model = mtier.offload(leaf * 2), leaf * 2
    before = remote.prefetch(reuse=True)
    for index, new in ((1, leaf[4] * 3), (slice(3, None, 2), torch.ones_like(leaf[:2]))):
        remote[index].copy_from(new)
        model[index] = new
    assert torch.equal(gradient(remote.prefetch(reuse=True), leaf), gradient(model, leaf))
    assert torch.equal(gradient(before, leaf), gradient(leaf * 2, leaf))
    assert not remote.copy_from(model.detach()).prefetch().requires_grad


def test_second_derivatives_pass_too(daemon):
    def through(x):
        remote = mtier.offload(x.sin().t())
        remote[1].copy_from(x[:, 0].cos())
        return remote[1:].prefetch().square()

    assert torch.autograd.gradgradcheck(through, torch.randn(2, 3).double().requires_grad_())


def test_leaves_destinations_and_no_grad_stay_outside_the_graph(leaf):
    with torch.no_grad():
        computed_without = mtier.offload(leaf.view(-1))
    remote = mtier.offload(leaf * 2)
    with torch.no_grad():
        results = [remote.prefetch(reuse=True)]
    results += [mtier.offload(leaf).prefetch(), computed_without.prefetch()]
    results.append(remote.prefetch(torch.empty_like(leaf)))
    assert not any(result.requires_grad for result in results)


@pytest.mark.parametrize("non_blocking", [False, True])
def test_the_graph_keeps_neither_the_source_nor_the_block(leaf, non_blocking):
    computed = leaf.repeat(1024, 1) * 2
    storage = weakref.ref(computed.untyped_storage())
    remote = mtier.offload(computed, non_blocking=non_blocking)
    del computed
    until(lambda: storage() is None, "the source to be freed")
    back = remote.prefetch()
    assert mtier.memory_allocated() == 0
    assert torch.autograd.grad(back.sum(), leaf)[0].cpu().eq(2048).all()
