"""offload_weights, for inference and for training over frozen weights."""

import contextlib
import copy
import io

import pytest
import torch
from torch import nn

import mtier
from mtier.training import _memory, _storage
from mtier.training._pager import PagedStorage
from mtier.training._weight_pager import UseOrder, WeightPager
from tests.python.samples import same
from tests.training.support import (
    Transformer,
    assert_same,
    batch,
    no_collection,
    train,
    transformer,
    tune_little,
)

pytestmark = pytest.mark.filterwarnings("error::mtier.MTierWarning")


def matrices(module):
    return sum(_storage.bytes_of(p) for p in module.parameters() if p.dim() > 1)


@pytest.fixture
def loads(monkeypatch):
    """The memory of each load so far, and the most bytes of them that have been alive at once."""

    class Watch(list):
        peak = 0

    watch, make = Watch(), _memory.temporary_target

    def record(*arguments):
        target = make(*arguments)
        watch.append((_storage.WeakStorage(target.untyped_storage()), target.nbytes))
        watch.peak = max(watch.peak, sum(size for weak, size in watch if weak.get() is not None))
        return target

    monkeypatch.setattr(_memory, "temporary_target", record)
    return watch


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, contextlib.nullcontext])
def test_inference_is_the_same(bank, device, mode):
    plain, model = transformer(device).eval().requires_grad_(False), transformer(device).eval()
    original = _storage.WeakStorage(model.blocks[0].up.weight.untyped_storage())
    weights = mtier.offload_weights(model)
    assert original.get() is None
    assert weights.size == mtier.memory_allocated() == matrices(plain)
    with mode():
        for step in range(2):
            assert same(model(batch(step, device)), plain(batch(step, device)))


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_training_is_the_same_with_three_layers_resident(bank, device, loads, reentrant):
    plain, model = (tune_little(transformer(device, layers=8, reentrant=reentrant)) for _ in "ab")
    optimizer = torch.optim.AdamW(model.parameters())
    mtier.offload_weights(model)
    assert train(model, optimizer) == train(plain, torch.optim.AdamW(plain.parameters()))
    assert_same(model, plain)
    assert 0 < loads.peak <= 3 * matrices(plain.blocks[0])
    assert all(a is b for a, b in zip(model.parameters(), optimizer.param_groups[0]["params"]))


def test_once_the_order_is_known_each_weight_is_loading_before_its_use(ram, monkeypatch):
    model = tune_little(transformer(layers=6))
    model.blocks = nn.ModuleList(model.blocks[i] for i in range(6))
    model.embedding.register_forward_hook(lambda _, __, x: model.blocks[4](x))
    weights = mtier.offload_weights(model)
    model(batch(0)).backward(), model(batch(0))
    missed, use = [], weights._pager.use

    def watch(used):
        missed.extend(paged for paged in used if not paged.is_loaded())
        return use(used)

    model(batch(0)).backward(), model(batch(0)).backward()
    monkeypatch.setattr(weights._pager, "use", watch)
    model(batch(0)).backward()
    assert len(missed) <= 4  # where the layer that is used twice is left


def test_the_order_outlives_weights_that_it_never_expected():
    pager, order = WeightPager(None), UseOrder()
    for _ in range(3):
        order.note_use(PagedStorage(pager, torch.device("cpu"), 1))
    assert list(order.coming()) == []


def test_a_model_on_meta_streams_from_a_share(bank, device, loads):
    plain = tune_little(transformer(device, layers=6))
    mtier.publish("base", plain)
    with torch.device("meta"):
        model = tune_little(Transformer(layers=6))
    mtier.offload_weights(model, share="base", device=device)
    assert mtier.memory_allocated() == 0
    losses = [train(each, torch.optim.AdamW(each.parameters())) for each in (model, plain)]
    assert losses[0] == losses[1]
    assert loads.peak <= 3 * matrices(plain.blocks[0])


def test_a_tie_is_stored_once_and_survives_the_restore(ram):
    model = nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 50, bias=False)).eval()
    weight = model[1].weight = model[0].weight
    weight.note, before = "kept", weight.detach().clone()
    weights = mtier.offload_weights(model)
    assert mtier.memory_allocated() == _storage.bytes_of(before)
    state = model.state_dict()
    assert state["0.weight"].data_ptr() == state["1.weight"].data_ptr()
    del state
    weights.restore(), weights.restore()
    assert model[0].weight is model[1].weight is weight
    assert (type(weight), weight.note, mtier.memory_allocated()) == (nn.Parameter, "kept", 0)
    assert same(weight, before)


def test_saving_copying_and_writing_see_real_weights(ram):
    plain, model = transformer().eval(), transformer().eval()
    mtier.offload_weights(model)
    for each in (plain, model):
        each.load_state_dict({key: value * 2 for key, value in each.state_dict().items()})
        with torch.no_grad():
            each.embedding.weight[3] = 5
            each.blocks[0].up.weight.data.t().add_(1)
    torch.save([model.state_dict(), model.blocks[0].state_dict()], file := io.BytesIO())
    assert b"mtier" not in file.getvalue()
    assert_same(
        torch.load(io.BytesIO(file.getvalue())), [plain.state_dict(), plain.blocks[0].state_dict()]
    )
    assert_same(copy.deepcopy(model), plain)
    assert model.embedding.weight[3].tolist() == [5] * 32


def test_modules_that_reach_into_their_children_work(ram):
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(4, 4, 3).to(memory_format=torch.channels_last)
            self.encoder = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
            self.lstm = nn.LSTM(16, 8)

        def forward(self, x):
            return self.lstm(self.encoder(self.conv(x).flatten(2)))[0]

    plain, x = Mixed().eval().requires_grad_(False), torch.randn(2, 4, 6, 6)
    model = copy.deepcopy(plain)
    with pytest.warns(mtier.MTierWarning, match="'lstm.weight_ih_l0' in memory.*1 more"):
        weights = mtier.offload_weights(model, exclude=model.encoder.linear1)
    assert weights.size == matrices(plain) - matrices(plain.lstm) - matrices(plain.encoder.linear1)
    assert same(model(x), plain(x))


def test_dropping_the_model_frees_its_room(ram):
    with no_collection():
        model = transformer().eval()
        mtier.offload_weights(model)
        model(batch(0))
        del model
        assert mtier.memory_allocated() == 0


def test_a_refusal_leaves_the_model_as_it_was(ram):
    plain, model = transformer(), transformer()
    with pytest.raises(mtier.MTierInvalidArgumentError, match="no parameter is frozen"):
        mtier.offload_weights(model)
    mtier.memory.set_memory_limit(matrices(model) // 2)
    with pytest.raises(mtier.MTierOutOfMemoryError) as refusal:
        mtier.offload_weights(model.eval())
    assert (bool(refusal.traceback), mtier.memory_allocated()) == (True, 0)
    assert all(type(p) is nn.Parameter and p.requires_grad for p in model.parameters())
    assert_same(model, plain)
    with pytest.raises(mtier.MTierInvalidArgumentError, match="share="):
        mtier.offload_weights(model.to("meta"))


def test_converting_a_model_or_assigning_data_streams_the_new_weights(ram):
    plain, model = transformer().eval(), transformer().eval()
    weights = mtier.offload_weights(model)
    views = [each.blocks[0].up.weight.t() for each in (plain, model)]
    for each in (plain, model):
        each.blocks[0].up.weight.data = each.blocks[0].up.weight.data + 1
        each.embedding.weight.data = torch.cat([each.embedding.weight, torch.ones(8, 32)])
        each.double()
    assert same(views.pop().clone(), views.pop())
    assert weights.size == mtier.memory_allocated() == matrices(plain)
    assert same(model(batch(0)), plain(batch(0)))
    weights.restore()
    assert_same(model, plain)


def test_data_that_was_swapped_out_can_be_put_back(ram):
    plain, model = transformer().eval(), transformer().eval()
    mtier.offload_weights(model)
    weight = model.blocks[0].up.weight
    old, weight.data = weight.data, torch.zeros(weight.shape)
    assert not same(model(batch(0)), plain(batch(0)))
    weight.data = old
    assert same(model(batch(0)), plain(batch(0)))
    assert mtier.memory_allocated() == matrices(plain)


def test_parameters_that_are_parts_of_one_weight_are_saved_as_such(ram):
    model = nn.Linear(4, 6, bias=False).eval()
    expected = model.weight.detach().clone().chunk(3)
    mtier.offload_weights(model)
    model.q, model.k, model.v = (nn.Parameter(part, False) for part in model.weight.chunk(3))
    assert_same([model.state_dict()[name] for name in "qkv"], expected)


def test_an_optimizer_made_before_streaming_from_a_share_still_trains(ram):
    plain, model = tune_little(transformer()), tune_little(transformer())
    mtier.publish("base", plain)
    optimizer = torch.optim.AdamW(model.parameters())
    mtier.offload_weights(model, share="base")
    assert train(model, optimizer) == train(plain, torch.optim.AdamW(plain.parameters()))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_autocast_reaches_into_compound_operations(ram, mode):
    plain = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True).requires_grad_(False)
    plain.eval()
    model, x = copy.deepcopy(plain), torch.randn(2, 4, 16)
    mtier.offload_weights(model)

    def results(layer):
        weight = layer.linear1.weight
        return layer(x), torch.einsum("bti,oi->bto", x, weight), torch.cdist(x[0], weight)

    with mode(), torch.autocast("cpu"):
        assert_same(results(model), results(plain))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_through_any_view_reaches_the_weight(ram, mode):
    plain = nn.Linear(4, 6).eval().requires_grad_(False)
    model = copy.deepcopy(plain)
    mtier.offload_weights(model)
    with mode():
        for w in (plain.weight, model.weight):
            for view in (w.flatten(), w.reshape(4, 6), w.T, w.view_as(w), w.float(), w.T.flatten()):
                view[:2].add_(1)
    assert_same(model, plain)


def test_attention_splits_its_weight_in_inference_mode(ram):
    plain, inputs = nn.MultiheadAttention(8, 2).eval().requires_grad_(False), torch.randn(3, 5, 8)
    model = copy.deepcopy(plain)
    mtier.offload_weights(model)
    with torch.inference_mode():
        assert_same(model(*inputs), plain(*inputs))


def test_the_casts_that_autocast_saves_hold_no_memory(ram):
    model, saved = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)).eval(), []
    mtier.offload_weights(model)
    noting = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t)
    with noting, torch.autocast("cpu"):
        model(torch.ones(3, 8, requires_grad=True))
    assert [(t.dtype, _storage.of(t)) for t in saved] == [(torch.bfloat16, None)] * 2
