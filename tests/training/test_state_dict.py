"""`state_dict()` of streamed weights and offloaded state: live, and saved in little memory."""

import concurrent.futures
import copy
import ctypes
import io
import pathlib
import re

import pytest
import torch
from torch import nn, optim

import mtier
from tests.harness import MIB
from tests.training.support import assert_same, batch, train, transformer
from tests.training.test_optimizer import pair

pytestmark = pytest.mark.filterwarnings("error::mtier.MTierWarning")


def streamed(device):
    plain, model = (transformer(device).eval().requires_grad_(False) for _ in "ab")
    return plain, model, mtier.offload_weights(model)


@pytest.mark.parametrize("foreach", [False, True])
def test_a_moving_average_reaches_the_weights(bank, device, foreach):
    plain, model, weights = streamed(device)
    for each in (plain, model):
        state = list(each.state_dict().values())
        if foreach:
            torch._foreach_lerp_(state, [torch.ones_like(t) for t in state], 0.1)
        for tensor in state:
            tensor.copy_(0.9 * tensor + 0.1)
    assert mtier.memory_allocated() == weights.size
    assert_same([model(batch(0, device)), model], [plain(batch(0, device)), plain])


def test_an_earlier_state_dict_follows_the_weights_and_a_deep_copy_does_not(ram, device):
    plain, model, weights = streamed(device)
    live, kept = model.state_dict(), copy.deepcopy(model.state_dict())
    model.embedding.weight.add_(1)
    weights.restore()
    model.embedding.weight.mul_(2)
    assert_same(live["embedding.weight"], (plain.embedding.weight + 1) * 2)
    assert {type(tensor) for tensor in kept.values()} == {torch.Tensor}
    assert_same(kept, plain.state_dict())


@pytest.mark.parametrize("whole", [False, True])
def test_an_earlier_state_dict_follows_the_steps(bank, device, whole):
    plain, baseline, model, optimizer = pair(device=device, steps=1, whole=whole)
    live, expected = optimizer.state_dict(), baseline.state_dict()
    kept, before = copy.deepcopy(live), copy.deepcopy(expected)
    torch.save(live, io.BytesIO())
    for packed in (live, expected):
        packed["state"][0]["exp_avg"].zero_()
        packed["state"][1]["step"] = torch.tensor(7.0)
    assert train(model, optimizer) == train(plain, baseline)
    assert_same([live, kept], [expected, before])


def test_steps_leave_the_checkpoint_that_was_loaded_alone(ram):
    _, baseline, model, optimizer = pair(steps=1)
    saved = copy.deepcopy(baseline.state_dict())
    optimizer.load_state_dict(saved)
    train(model, optimizer)
    assert_same(saved, baseline.state_dict())


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("call", ["save", "async_save"])
def test_a_distributed_checkpoint_loads_in_place(bank, device, tmp_path, call):
    import torch.distributed.checkpoint as dcp

    def job(steps):
        _, _, _, optimizer = pair(device=device, steps=steps)
        _, model, _ = streamed(device)
        model.embedding.weight.add_(steps)
        return {"model": model, "optimizer": optimizer}

    saved, resumed = job(3), job(1)
    saving = getattr(dcp, call)(
        {k: v.state_dict() for k, v in saved.items()}, checkpoint_id=tmp_path
    )
    if call == "async_save":
        saving.result()
    dcp.load({key: value.state_dict() for key, value in resumed.items()}, checkpoint_id=tmp_path)
    assert_same(resumed, saved)


def test_a_write_by_numpy_reaches_the_weight(bank):
    plain, model, _ = streamed("cpu")
    for each in (plain, model):
        array = each.state_dict()["embedding.weight"].numpy()
        each(batch(0))
        array[3] = 5
        each.state_dict()["blocks.0.up.weight"].untyped_storage().fill_(0)
        del array
    assert_same([model(batch(0)), model], [plain(batch(0)), plain])


def test_saving_a_share_takes_none_of_the_bank(bank, device):
    mtier.publish("base", plain := transformer(device).eval())
    model = transformer(device).eval()
    mtier.offload_weights(model, share="base")
    torch.save(model.state_dict(), io.BytesIO())
    assert_same(model(batch(0, device)), plain(batch(0, device)))
    assert mtier.memory_allocated() == 0


def test_it_can_be_published_and_offloaded(ram, device):
    _, baseline, _, optimizer = pair(device=device, steps=1)
    plain, model, _ = streamed(device)
    mtier.publish("job", {"model": model, "optimizer": optimizer.state_dict()})
    state = mtier.attach("job", device=device)
    assert_same(state["optimizer"]["state"], baseline.state_dict()["state"])
    assert_same(state["model"]["embedding.weight"], plain.embedding.weight)
    back = mtier.offload(model.embedding.weight).prefetch()
    assert back.device == plain.embedding.weight.device
    assert_same(back, plain.embedding.weight)


def test_a_folder_that_takes_no_file_is_named(connect, disk, monkeypatch, tmp_path):
    connect(disk)
    plain, model, _ = streamed("cpu")
    monkeypatch.setenv("TMPDIR", str(tmp_path / "absent"))
    with pytest.raises(mtier.MTierOutOfMemoryError, match=r"absent.*Set TMPDIR"):
        torch.save(model.state_dict(), io.BytesIO())
    assert_same(model, plain)


def anonymous_bytes():
    status = pathlib.Path("/proc/self/status").read_text()
    return int(re.search(r"RssAnon:\s*(\d+)", status)[1]) << 10


def rise_during(call, device):
    """The most of the GPU's memory, and of anonymous memory. Sampling can only miss a peak."""
    ctypes.CDLL(None).malloc_trim(0)
    before = most = anonymous_bytes()
    if on_gpu := device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        running = pool.submit(call)
        while not concurrent.futures.wait([running], 0.002).done:
            most = max(most, anonymous_bytes())
    running.result()
    return max(most - before, torch.cuda.max_memory_allocated() - held if on_gpu else 0)


@pytest.mark.parametrize("kind", ["host", "disk"])
@pytest.mark.parametrize("form", ["weights", "state", "safetensors", "pretrained"])
def test_a_save_holds_few_tensors_and_loads_without_mtier(
    connect, disk, device, tmp_path, kind, form
):
    # A machine that only checks its GPU may lack them.
    transformers, safetensors = map(pytest.importorskip, ("transformers", "safetensors.torch"))
    connect(disk if kind == "disk" else "kind=host,size=256MiB,reserve=0")
    path = tmp_path / "model.safetensors"
    sizes = {"hidden_size": 256, "intermediate_size": 512, "vocab_size": 512}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=12, tie_word_embeddings=True)
    model = transformers.LlamaForCausalLM(config).to(device).eval()
    if form == "state":
        for parameter in model.parameters():
            parameter.grad = parameter.detach()
        (owner := optim.SGD(model.parameters(), momentum=0.9)).step()
        expected, owner = copy.deepcopy(owner.state_dict()), mtier.OffloadOptimizer(owner)
    else:
        model.save_pretrained(tmp_path)  # which imports much
        expected, owner = copy.deepcopy(model.state_dict()), model
        mtier.offload_weights(model)
    save = {
        "safetensors": lambda: safetensors.save_model(model, path),
        "pretrained": lambda: model.save_pretrained(tmp_path),
    }.get(form, lambda: torch.save(owner.state_dict(), path))
    assert rise_during(save, device) < 10 * MIB < path.stat().st_size / 3
    assert b"mtier" not in path.read_bytes()
    if form in ("weights", "state"):
        assert_same(torch.load(io.BytesIO(path.read_bytes())), expected)
    else:
        saved = safetensors.load_file(path)
        assert len(saved) == len(expected) - 1
        assert_same(saved, {name: expected[name] for name in saved})


def test_a_saved_tie_is_still_one(ram, device):
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9, bias=False)).to(device).eval()
    model[1].weight = model[0].weight
    mtier.offload_weights(model)
    torch.save(model.state_dict(), file := io.BytesIO())
    first, second = torch.load(io.BytesIO(file.getvalue())).values()
    assert (first.data_ptr(), first.device.type) == (second.data_ptr(), device.type)


def test_a_whole_model_is_saved_without_mtier(ram, device):
    plain, model, _ = streamed(device)
    torch.save(model, file := io.BytesIO())
    assert b"mtier" not in file.getvalue()
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert_same([loaded, loaded(batch(0, device))], [plain, plain(batch(0, device))])


def test_a_restore_after_a_save_frees_the_bank(ram):
    plain, model, weights = streamed("cpu")
    state = model.state_dict()
    assert all(tensor.data_ptr() for tensor in state.values())
    weights.restore()
    del state
    assert mtier.memory_allocated() == 0
    assert_same(model, plain)


def test_state_that_was_loaded_into_a_full_bank_stays_live(ram):
    plain, baseline, model, optimizer = pair(steps=1)
    mtier.memory.set_memory_limit(0)
    with pytest.warns(mtier.MTierWarning, match="stays resident"):
        optimizer.load_state_dict(copy.deepcopy(baseline.state_dict()))
    held, live = optimizer.state[model.embedding.weight]["exp_avg"], optimizer.state_dict()
    mtier.memory.set_memory_limit(mtier.memory.NO_LIMIT)
    assert train(model, optimizer) == train(plain, baseline)
    assert_same([live, held], [baseline.state_dict(), live["state"][0]["exp_avg"]])


@pytest.mark.gpu
def test_a_gpu_library_is_given_the_gpus_memory(ram):
    _, model, _ = streamed("cuda")
    with pytest.warns(mtier.MTierWarning, match="address"):
        address, _ = model.state_dict()["embedding.weight"].__cuda_array_interface__["data"]
    assert address == torch.from_dlpack(model.embedding.weight).data_ptr()
