"""offload_activations: the same gradients, and what it holds when."""

import contextlib
import resource
import signal
import warnings

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import mtier
from mtier.training import _storage
from tests.harness import KIB, MIB
from tests.python.samples import LAYOUTS, present, random, same
from tests.training.support import (
    assert_same,
    await_freed,
    batch,
    everything,
    no_collection,
    transformer,
)

pytestmark = pytest.mark.filterwarnings("error::mtier.MTierWarning")


class Save(torch.autograd.Function):
    """Saves what it is given, and tells `seen` what comes back."""

    @staticmethod
    def forward(ctx, x, seen, *tensors):
        ctx.seen = seen
        ctx.save_for_backward(*tensors)
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        saved = ctx.saved_tensors
        ctx.seen(*saved)
        return grad, None, *[None] * len(saved)


def save(*tensors, seen=lambda *_: None, after=None):
    return Save.apply(
        torch.ones((), requires_grad=True) if after is None else after, seen, *tensors
    )


def chain(count, size=MIB, seen=lambda *_: None):
    """Saves so many tensors, each filled with its number."""
    loss = None
    for number in range(count):
        loss = save(torch.full((size,), number, dtype=torch.uint8), seen=seen, after=loss)
    return loss


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


@pytest.mark.parametrize("dtype", present("bool bfloat16 float8_e4m3fn float32"))
def test_every_layout_comes_back_with_its_strides_and_alignment(bank, device, dtype):
    for name, arrange in LAYOUTS.items():
        whole, back = random(4, 6, 8, 10, dtype=dtype), []
        whole = whole.view(torch.uint8) > 127 if dtype is torch.bool else whole
        with everything() as offloader:
            loss = save(arrange(whole.to(device, copy=True)), seen=back.append)
        loss.backward()
        (tensor,), expected = back, arrange(whole)
        assert same(tensor, expected), name
        assert (tensor.shape, tensor.stride()) == (expected.shape, expected.stride())
        assert tensor.data_ptr() % 64 == expected.data_ptr() % 64
        assert offloader.stats.offloaded_bytes == (
            _storage.bytes_of(whole) if tensor.numel() else 0
        )


def test_a_broadcast_is_not_expanded_and_aliases_are_stored_once(ram, device):
    back = []
    with everything():
        z = torch.randn(32, 32, dtype=torch.complex64, device=device)
        views = [z, z.t(), z[3].expand(999, 32), z.conj(), z.conj().imag, z.view(torch.uint8)]
        expected = [view.clone() for view in views]
        loss = save(*views, seen=lambda *tensors: back.extend(tensors))
        original = _storage.WeakStorage(z.untyped_storage())
        del z, views
    await_freed(original)
    assert mtier.memory_allocated() == 32 * 32 * 8
    loss.backward()
    assert all(map(same, back, expected))
    assert len({tensor.untyped_storage().data_ptr() for tensor in back}) == 1


def test_weights_buffers_inputs_and_foreign_memory_stay(ram):
    layer, data = torch.nn.Linear(64, 64), torch.randn(1000, 64)
    with everything() as offloader:
        foreign = torch.frombuffer(bytearray(4096), dtype=torch.uint8)
        loss = save(layer.weight.detach().t(), foreign, after=layer(data[:50]).sum())
        del foreign
    loss.backward()
    assert offloader.stats.offloaded_bytes == 0


@pytest.mark.parametrize("what", ["small", "weight", "held", "offloaded"])
def test_a_change_in_place_makes_backward_raise(ram, what):
    x = torch.nn.Parameter(torch.randn(256 * KIB if what != "small" else 4))
    with mtier.offload_activations(resident_bytes=0):
        saved = x if what == "weight" else x * 2
        loss = saved[1:].sin().sum()
        if what == "held":
            saved.add_(1)
    assert mtier.memory_allocated() == (MIB if what in ("held", "offloaded") else 0)
    if what != "held":
        saved.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_tensor_saved_again_after_a_change_comes_back_changed(late):
    x, back = torch.zeros(1000, requires_grad=True), []
    with everything():
        h = x + 1
        stale = save(h)
        fresh = save(h.add_(1), seen=back.append)
        del h
    fresh.backward()
    assert back[0].eq(2).all()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_a_buffer_that_is_filled_after_it_was_saved_comes_back_filled(ram):
    back = []
    with everything():
        noise = torch.zeros(1000)
        loss = save(torch.ones(1000), after=save(noise, seen=back.append))
        noise.data.fill_(7)  # as RReLU does, unseen by the version counter
        del noise
    assert mtier.memory_allocated() == 8000
    loss.backward()
    assert back[0].eq(7).all()


def test_new_tensors_at_reused_addresses_are_not_taken_for_old_ones(bank):
    back = []
    with everything():
        loss = chain(200, 8 * KIB, lambda tensor: back.append(tensor.unique().tolist()))
    loss.backward()
    assert back == [[number] for number in reversed(range(200))]


def unused_branch(model, around):
    with around():
        loss, _unused = model(batch(0)), model(batch(1))
    loss.backward()


def discarded_forward(model, around):
    with around():
        model(batch(0))
        model(batch(1)).backward()


def retained_graph(model, around):
    with around():
        loss = model(batch(0))
    loss.backward(retain_graph=True)
    loss.backward()


def exception_mid_forward(model, around):
    failing = model.blocks[2].register_forward_hook(lambda *_: 1 / 0)
    with failing, pytest.raises(ZeroDivisionError), around():
        model(batch(0))
    discarded_forward(model, around)


def exception_mid_backward(model, around):
    with around():
        loss = model(batch(0))
    with model.blocks[1].up.weight.register_hook(lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
        loss.backward(retain_graph=True)
    model.zero_grad()
    loss.backward()


def second_derivative(model, around):
    with around():
        (slope,) = torch.autograd.grad(
            model(batch(0)), model.blocks[0].up.weight, create_graph=True
        )
        penalty = slope.square().sum()
    penalty.backward()


def forwards_in_a_pipeline(model, around):
    losses = []
    for step in range(3):
        with around():
            losses.append(model(batch(step)))
    for loss in losses:
        loss.backward()


@pytest.mark.parametrize(
    "program",
    [
        *(unused_branch, discarded_forward, retained_graph, exception_mid_forward),
        *(exception_mid_backward, second_derivative, forwards_in_a_pipeline),
    ],
)
@pytest.mark.parametrize("bank", ["disk", "late"], indirect=True)
def test_odd_graphs_equal_the_baseline_and_leave_nothing(bank, program):
    program(plain := transformer(), contextlib.nullcontext)
    model, offloader = transformer(), everything()
    with no_collection():
        program(model, lambda: offloader)
        assert mtier.memory_allocated() == 0
    assert offloader.stats.offloaded_bytes > 0
    assert_same(gradients(model), gradients(plain))


def run_in_order(order, **options):
    """Separate graphs in one pass, unwound in this order. For each, gives the bytes read so far."""
    read, back = [], []

    def seen(tensor):
        read.append(offloader.stats.prefetched_bytes // MIB)
        back.append(tensor.unique().tolist())

    with mtier.offload_activations(in_flight_bytes=2 * MIB, **options) as offloader:
        losses = [save(torch.full((MIB,), n, dtype=torch.uint8)) for n in range(len(order))]
    offloader._forward._writer.queue.wait()
    stored = {a.index: a.remote and a.remote.bank_id for a in offloader._forward._live.values()}
    hook = torch.ones((), requires_grad=True).clone()
    hook.register_hook(lambda _: [seen(losses[n].grad_fn.saved_tensors[0]) for n in order] and None)
    hook.backward()
    assert back == [[n] for n in order]
    return read, stored


def test_loading_follows_the_last_order_and_survives_another(ram):
    shuffled = [2, 7, 0, 5, 3, 1, 6, 4]
    ahead = [3, 4, 5, 6, 7, 8, 8, 8]
    assert run_in_order(list(range(8))[::-1], resident_bytes=0)[0] == ahead
    assert run_in_order(shuffled, resident_bytes=0)[0] != ahead
    assert run_in_order(shuffled, resident_bytes=0)[0] == ahead


def test_what_is_needed_first_stays(ram):
    order = [2, 7, 0, 5, 3, 1, 6, 4]
    for expected in ({6, 7}, {2, 7}):
        _, stored = run_in_order(order, resident_bytes="25%")
        assert {number for number, bank in stored.items() if bank is None} == expected


def test_what_is_needed_last_goes_to_the_slowest_bank(connect, disk):
    connect("name=ram,kind=host,size=8MiB,reserve=0,overflow=ssd", disk)
    order = list(range(16))[::-1]
    run_in_order(order, resident_bytes=0)
    for _ in range(2):
        _, stored = run_in_order(order, resident_bytes=0)
        assert [stored[number] for number in order] == [0] * 7 + [1] * 9


def test_copies_overlap_the_forward_pass_within_their_bound(late):
    held = []
    with mtier.offload_activations(resident_bytes=0, in_flight_bytes=3 * MIB) as offloader:
        loss = None
        for _ in range(10):
            loss = save(torch.ones(MIB, dtype=torch.uint8), after=loss)
            held.append(late.held)
    assert held == [0, 1, 2, 3, 3, 3, 3, 3, 3, 3]
    assert offloader.stats.stalled_seconds > 0


def test_a_retained_graph_keeps_nothing_loaded(ram):
    loaded = []
    with everything():
        loss = chain(
            4, seen=lambda tensor: loaded.append(_storage.WeakStorage(tensor.untyped_storage()))
        )
    loss.backward(retain_graph=True)
    for weak in loaded:
        await_freed(weak)
    assert (len(loaded), mtier.memory_allocated()) == (4, 4 * MIB)


def test_a_full_bank_warns_once_and_every_step_is_right(connect):
    connect("kind=host,size=4MiB,reserve=0")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            back = []
            with everything() as offloader:
                loss = chain(10, seen=lambda tensor, back=back: back.append(tensor.unique().item()))
            loss.backward()
            assert back == list(range(10))[::-1]
            assert (offloader.stats.offloaded_bytes, offloader.stats.refused_bytes) == (
                4 * MIB,
                6 * MIB,
            )
    assert [(w.category, "stay resident" in str(w.message)) for w in caught] == [
        (mtier.MTierWarning, True)
    ]


@pytest.mark.parametrize("trouble", ["the drive fails", "the daemon dies"])
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_a_bank_that_fails_mid_step_loses_nothing(connect, disk, monkeypatch, trouble, dtype):
    monkeypatch.setenv("MTIER_TIMEOUT", "3")
    daemon, back = connect(disk), []
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    offloader = mtier.offload_activations(resident_bytes=0, in_flight_bytes=2 * MIB, dtype=dtype)

    def seen(tensor):
        back.append(tensor.unique().item())

    def forward(loss=None):
        for number in range(40):
            if number == 3 and trouble == "the drive fails":
                resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
            elif number == 3:
                daemon.stop(signal.SIGKILL)
            loss = save(torch.full((MIB // 4,), float(number)), seen=seen, after=loss)
        return loss

    try:
        with pytest.warns(mtier.MTierWarning), offloader:
            loss = forward()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    loss.backward()
    assert back == list(range(40))[::-1]


def test_narrowing_halves_floats_alone_whenever_the_copy_ends(late):
    floats, counts, back = torch.randn(1000), torch.arange(1000), []
    with mtier.offload_activations(min_bytes=0, resident_bytes=0, dtype=torch.bfloat16):
        loss = save(floats.clone(), counts.clone(), seen=lambda *tensors: back.extend(tensors))
    assert mtier.memory_allocated() == 2000 + 8000
    loss.backward()
    assert_same(back, [floats.bfloat16().float(), counts])


@pytest.mark.parametrize("fill", [-torch.inf, -1e4, -1e9, torch.finfo().min])
def test_scaled_fp8_keeps_gradients_near_with_a_quarter_of_the_bytes(ram, fill):
    x = (torch.randn(64, 240) * 1e4).requires_grad_()
    mask = torch.zeros(240).index_fill_(0, torch.arange(0, 240, 7), fill)

    def forward():
        return (x / 1e4 + mask).log_softmax(1)[:, 1].sum() + (x * 1).square().sum() / 1e9

    [expected] = torch.autograd.grad(forward(), x)
    with mtier.offload_activations(min_bytes=0, resident_bytes=0, dtype=mtier.scaled_fp8):
        loss = forward()
    assert mtier.memory_allocated() == 2 * 64 * 256
    assert (torch.autograd.grad(loss, x)[0] - expected).norm() < 0.05 * expected.norm()


def test_what_lies_in_the_gaps_of_a_tensor_does_not_set_its_scales(ram):
    x = torch.ones(16, 24, requires_grad=True)
    with mtier.offload_activations(min_bytes=0, resident_bytes=0, dtype=mtier.scaled_fp8):
        loss = (x * torch.full((16, 32), 1e30)[:, :24].fill_(3)).sum()
    assert mtier.memory_allocated() > 0
    assert torch.autograd.grad(loss, x)[0].eq(3).all()


class Marked(torch.Tensor):
    pass


@pytest.mark.parametrize("size", [8, MIB])
def test_backward_gets_the_objects_that_were_saved(ram, device, size):
    weight = torch.nn.Parameter(torch.ones(size, device=device))
    kept = [weight, None, weight.detach(), weight * 2, weight.detach().as_subclass(Marked)]
    dropped = [weight * 3, (weight * 4).as_subclass(Marked)]
    for number, tensor in enumerate(dropped):
        tensor.mark = number
    seen = []
    with mtier.offload_activations(resident_bytes=0):
        loss = save(*kept, *dropped, seen=lambda *tensors: seen.extend(tensors))
        del dropped, tensor
    loss.backward()
    assert list(map(id, seen[:5])) == list(map(id, kept))
    assert [(type(t), t.mark, t[0].item()) for t in seen[5:]] == [
        (torch.Tensor, 0, 3),
        (Marked, 1, 4),
    ]


def test_what_checkpointing_recomputes_is_not_taken_for_its_input(ram):
    seen, weight = [], torch.nn.Parameter(torch.ones(8))
    with mtier.offload_activations():
        loss = checkpoint(lambda w: save(w * 2, seen=seen.append), weight, use_reentrant=False)
    loss.backward()
    assert seen[0].eq(2).all()


@pytest.mark.parametrize(
    "bad",
    [
        *({"bank_id": "nvme"}, {"min_bytes": -1}, {"resident_bytes": "101%"}, {"exclude": "head"}),
        *({"resident_bytes": 0.5}, {"in_flight_bytes": None}, {"dtype": torch.int8}),
    ],
)
def test_bad_options_raise_before_the_forward_pass(ram, bad):
    with pytest.raises(mtier.MTierInvalidArgumentError):
        mtier.offload_activations(**bad)


def test_sparse_and_nested_tensors_pass_through(ram):
    dense = torch.randn(40, 40, requires_grad=True)
    with everything(), warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        nested = torch.nested.as_nested_tensor([dense[:3], dense[:9]], layout=torch.jagged)
        loss = torch.sparse.mm(torch.eye(40).to_sparse(), dense).sum() + nested.sin().values().sum()
    loss.backward()
    assert torch.equal(dense.grad[20], torch.ones(40))


def test_a_change_made_by_backward_itself_is_noticed(ram):
    with everything():
        loss = save(torch.ones(1000), seen=lambda tensor: tensor.mul_(2))
    loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_discarded_passes_do_not_raise_what_may_stay(ram):
    offloader = mtier.offload_activations()
    for _ in range(40):
        before = offloader.stats.offloaded_bytes
        with offloader:
            _loss = chain(8, 64 * KIB)
    assert offloader.stats.offloaded_bytes - before >= 4 * 64 * KIB
