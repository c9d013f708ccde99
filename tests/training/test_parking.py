"""park and restore."""

import copy
import gc
import io
import weakref

import pytest
import torch

import mtier
from mtier.training import _memory, _storage
from tests.training.support import assert_same, batch, train, transformer

pytestmark = pytest.mark.filterwarnings("error::mtier.MTierWarning")


def trained(device="cpu", wrap=lambda optimizer: optimizer):
    """With state, and with gradients that are yet to be applied."""
    model = transformer(device)
    optimizer = wrap(torch.optim.AdamW(model.parameters()))
    train(model, optimizer, range(2))
    model(batch(2, device)).backward()
    return model, optimizer


def parked_error():
    return pytest.raises(mtier.MTierInvalidArgumentError, match="is parked")


@pytest.mark.parametrize("offloaded", [False, True])
def test_all_memory_goes_and_training_goes_on_the_same(bank, device, offloaded):
    plain, baseline = trained(device)
    model, optimizer = trained(device, mtier.OffloadOptimizer) if offloaded else trained(device)
    objects = [*model.parameters(), *model.buffers(), *(p.grad for p in model.parameters())]
    objects += [] if offloaded else [t for own in optimizer.state.values() for t in own.values()]
    memory = [_storage.WeakStorage(tensor.untyped_storage()) for tensor in objects]
    size = sum(_storage.bytes_of(tensor) for tensor in objects)
    with mtier.park(model, optimizer) as parked:
        assert not any(weak.get() for weak in memory)
        assert size <= parked.size < size + 1000
    assert all(a is b for a, b in zip(objects, model.parameters()))
    assert {type(tensor) for tensor in objects} == {torch.Tensor, torch.nn.Parameter}
    assert train(model, optimizer) == train(plain, baseline)
    assert_same([model, optimizer], [plain, baseline])
    assert (mtier.memory_allocated() > 0) == offloaded


def test_nothing_computes_with_or_saves_empty_tensors(ram):
    model, optimizer = trained()
    loss, weight = model(batch(0)), model.embedding.weight
    saved = copy.deepcopy(model.state_dict())
    with pytest.warns(mtier.MTierWarning, match="another tensor views"):  # what `loss` has saved
        parked = mtier.park(model, optimizer)
    for use in (
        *(model.state_dict, model.blocks[0].state_dict, optimizer.step, optimizer.state_dict),
        *(lambda: model(batch(0)), lambda: model.load_state_dict(saved), model.half),
        *(lambda: weight * 2, lambda: weight.data, lambda: weight.grad),
        *(lambda x=x: torch.save(x, io.BytesIO()) for x in (model, weight, optimizer)),
        *(lambda: copy.deepcopy(model), lambda: mtier.park(model.children())),
        *(lambda: mtier.offload_weights(model), lambda: mtier.OffloadOptimizer(optimizer)),
    ):
        with parked_error():
            use()
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward(retain_graph=True)
    assert (repr(weight), weight.numel(), weight.dtype) == ("<parked>", 0, torch.float32)
    parked.restore(), parked.restore()
    loss.backward()
    assert_same(model.state_dict(), saved)


def test_a_handle_that_was_dropped_is_found_again(ram):
    plain, (model, optimizer) = trained(), trained(wrap=mtier.OffloadOptimizer)
    mtier.park(model, optimizer)
    gc.collect()
    assert mtier.Parked.of(model) is mtier.Parked.of(optimizer) is mtier.Parked.of(model.blocks)
    mtier.Parked.of(model).restore()
    assert mtier.Parked.of(model) is None
    assert_same([model, optimizer], plain)


def test_ctrl_c_at_the_end_leaves_it_unparked(ram, monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    model = transformer()
    monkeypatch.setattr(_memory, "empty_caches", interrupt)
    with pytest.raises(KeyboardInterrupt):
        mtier.park(model)
    assert_same(model, transformer())


def test_ties_views_and_mapped_files_come_back(ram, tmp_path):
    import safetensors.torch  # which a machine that only checks its GPU may lack

    safetensors.torch.save_file({"weight": torch.randn(9, 5)}, tmp_path / "w")
    model = torch.nn.ModuleList(torch.nn.Linear(5, 9, bias=False) for _ in range(3))
    model[0].weight = torch.nn.Parameter(safetensors.torch.load_file(tmp_path / "w")["weight"])
    assert _storage.is_foreign(model[0].weight.untyped_storage())
    model[1].weight = model[0].weight
    model.row = model[2].weight.detach()[3, ::2]
    with torch.inference_mode():
        model.register_buffer("cache", torch.ones(4))
    before = copy.deepcopy(model.state_dict())
    with mtier.park(model) as parked:
        assert parked.size == mtier.memory_allocated() == 2 * 9 * 5 * 4 + 16
    assert_same(model.state_dict(), before)
    assert model[1].weight is model[0].weight
    model.row.fill_(7)
    assert model[2].weight[3, 2] == 7


def test_memory_that_others_view_is_not_counted_and_stays_shared(ram):
    model = torch.nn.Linear(100, 100)
    alias = model.weight.detach()
    with pytest.warns(mtier.MTierWarning, match="'weight' in memory"):
        parked = mtier.park(model)
    with parked:
        assert parked.size == mtier.memory_allocated() == model.out_features * 4
        assert alias.isfinite().all()
    assert alias.data_ptr() == model.weight.data_ptr()


def test_a_write_through_a_view_counts_though_the_view_is_dropped(ram, device):
    model = torch.nn.Linear(4, 4, device=device)
    state = model.state_dict()
    with pytest.warns(mtier.MTierWarning), mtier.park(model):
        state.pop("weight").fill_(7)
    assert model.weight.unique().tolist() == [7]


@pytest.mark.parametrize("move", [mtier.park, mtier.offload_weights])
def test_shared_memory_stays_shared(ram, move):
    model = torch.nn.Linear(4, 4).share_memory().eval()
    address = model.weight.data_ptr()
    with pytest.warns(mtier.MTierWarning, match="other processes share"):
        moved = move(model)
    moved.restore()
    assert (model.weight.is_shared(), model.weight.data_ptr()) == (True, address)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("move", [mtier.park, mtier.offload_weights])
@pytest.mark.parametrize("traced", [False, True])
def test_a_torchscript_model_moves(ram, move, traced):
    plain, x = torch.nn.Sequential(torch.nn.Linear(8, 8, bias=False)).eval(), torch.randn(2, 8)
    model = copy.deepcopy(plain)
    model = torch.jit.trace(model, x) if traced else torch.jit.script(model)
    moved = move(model)
    assert moved.size == mtier.memory_allocated() == 8 * 8 * 4
    for _ in range(3 * (move is mtier.offload_weights)):  # it is optimized after some runs
        assert_same(model(x), plain(x))
    moved.restore()
    assert_same([model(x), model], [plain(x), plain])


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
@pytest.mark.parametrize("move", [mtier.park, mtier.offload_weights])
def test_weights_that_are_not_plain_memory_are_named(ram, move):
    sparse = torch.nn.ParameterDict({"table": torch.eye(3).to_sparse()}).eval()
    packed = torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(torch.nn.Linear(4, 4)))
    for model, name in ((sparse, "'table'"), (packed, "'LinearPackedParams'")):
        with pytest.warns(mtier.MTierWarning, match=f"leaves {name} in memory"):
            move(model).restore()


def test_the_model_keeps_the_handle_alive(ram):
    model = transformer()
    handle = weakref.ref(mtier.park(model))
    gc.collect()
    handle().restore()
    assert_same(model, transformer())
    assert handle() is None
    mtier.park(model)
    del model
    gc.collect()
    assert mtier.memory_allocated() == 0


def test_a_failure_either_way_loses_nothing(ram, monkeypatch):
    (plain, baseline), (model, optimizer) = trained(), trained()
    mtier.memory.set_memory_limit("100KiB")
    with pytest.raises(mtier.MTierOutOfMemoryError):
        mtier.park(model, optimizer)
    assert mtier.memory_allocated() == 0
    assert_same([model, optimizer], [plain, baseline])
    mtier.memory.set_memory_limit(mtier.memory.NO_LIMIT)
    parked = mtier.park(model, optimizer)
    with monkeypatch.context() as short:
        short.setattr(torch, "empty_strided", lambda *_, **__: torch.empty(1 << 60))
        with pytest.raises(RuntimeError, match="allocate"):
            parked.restore()
    with parked_error():
        model(batch(0))
    parked.restore()
    assert train(model, optimizer) == train(plain, baseline)
