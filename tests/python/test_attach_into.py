"""`attach(into=)` against `load_state_dict`."""

import functools
import itertools
import random

import pytest
import torch
from torch import distributed, nn
from torch.nn.utils import parametrizations, prune

import mtier
from tests.python.samples import needs_torch, same


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, connect):
    spare = ["name=hbm,kind=gpu,size=64MiB"] if request.param == "cuda" else []
    connect("name=ram,kind=host,size=64MiB,reserve=0", *spare)
    return request.param


@pytest.fixture(autouse=True)
def _a_daemon(request):
    if not {"device", "gpu", "any_bank"} & set(request.fixturenames):
        request.getfixturevalue("daemon")


def build(make, device):
    with torch.device(device):
        return make()


def values(model):
    return {name: value.clone() for name, value in model.state_dict().items()}


def assert_holds(model, state):
    own = model.state_dict()
    assert list(own) == list(state)
    assert [name for name in own if not same(own[name], state[name])] == []


def refuses(cause):
    return pytest.raises(mtier.MTierInvalidArgumentError, match=cause)


def step(model, optimizer, batch):
    optimizer.zero_grad()
    model(batch).square().sum().backward()
    optimizer.step()


class Marked(nn.Parameter):
    pass


@needs_torch("2.2")
@pytest.mark.parametrize("start", ["meta", "own"])
@pytest.mark.parametrize("copies", [False, True])
def test_parameters_stay_the_objects_that_an_optimizer_knows(device, start, copies):
    plain, batch = nn.Linear(4, 4, device=device), torch.ones(4, device=device)
    mtier.publish("s", plain, "ram")
    model = nn.Linear(4, 4, device="meta" if start == "meta" else device)
    model.weight = weight = Marked(model.weight.data)
    weight.skip_decay, calls = True, []
    weight.register_hook(lambda _: calls.append("gradient"))
    weight.register_post_accumulate_grad_hook(lambda _: calls.append("accumulated"))
    for each in (model, plain):
        each.bias.requires_grad_(False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    awaits_backward = model(batch.to(weight.device))

    with torch.inference_mode():
        mtier.attach("s", into=model, device=device, copy=copies)
    del awaits_backward
    step(model, optimizer, batch)
    step(plain, torch.optim.SGD(plain.parameters(), lr=0.1), batch)
    assert model.weight is weight
    assert (type(weight), vars(weight)) == (Marked, {"skip_decay": True})
    assert calls == ["gradient", "accumulated"]
    assert_holds(model, plain.state_dict())


def test_dtypes_are_the_shares_unless_it_copies(device):
    source = nn.Linear(4, 4).bfloat16()
    mtier.publish("s", source, "ram")
    assigned, copied = (nn.Linear(4, 4, device=device) for _ in range(2))
    assigned(torch.ones(4, device=device)).sum().backward()
    address = copied.weight.data_ptr()
    mtier.attach("s", into=assigned)
    mtier.attach("s", into=copied, copy=True)
    assert (assigned.weight.dtype, assigned.weight.grad.dtype) == (torch.bfloat16, torch.bfloat16)
    assert copied.weight.data_ptr() == address
    assert_holds(copied, source.float().state_dict())
    with refuses("Give into="):
        mtier.attach("s", copy=True)


def test_backward_through_the_old_weights_fails_as_after_a_load():
    model = nn.Linear(4, 4)
    mtier.publish("s", nn.Linear(4, 4))
    loss = model(torch.ones(2, 4, requires_grad=True)).sum()
    mtier.attach("s", into=model)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def wrapped(module, name):
    return nn.ModuleDict({name: module})


def test_error_lists_both_sides_and_points_out_a_prefix():
    def make(blocks="layers", layer=lambda each: each):
        return nn.ModuleDict({blocks: layer(nn.Linear(2, 2)), "head": nn.Linear(2, 2)})

    mtier.publish("s", make())
    mtier.publish("compiled", wrapped(make(), "_orig_mod"))
    with refuses(r"for 'body.weight', 'body.bias',.* has 'layers.weight', 'layers.bias',"):
        mtier.attach("s", into=make("body"))
    with refuses(r"model's names have 'base_layer\.'"):
        mtier.attach("s", into=make(layer=lambda each: wrapped(each, "base_layer")))
    with refuses(r"share's names have '_orig_mod\.'"):
        mtier.attach("compiled", into=make(), strict=False)


@pytest.mark.parametrize("start", ["cpu", "meta"])
def test_what_the_share_ties_stays_apart_in_models_and_in_the_state(any_bank, start):
    source = nn.Linear(4, 4)
    mtier.publish("s", {"policy": source, "reference": source, "best": source})
    models = {name: nn.Linear(4, 4, device=start) for name in ("policy", "reference")}
    state = mtier.attach("s", into=models)
    for number, model in enumerate(models.values()):
        model.weight.data.fill_(number)
    assert [model.weight.unique().item() for model in models.values()] == [0, 1]
    assert same(state["best"]["weight"], source.weight)


class Random(nn.Module):
    """Tensors that are one object, aliases, transposes, parts or neighbours of one another."""

    def __init__(self, seed):
        super().__init__()
        choose = random.Random(seed)
        made = []
        for number in range(choose.randint(1, 4)):
            self.add_module(f"m{number}", child := nn.Module())
            for name in "abc":
                tensor = torch.randn(4, 4)
                if made and choose.random() < 0.6:
                    tensor = choose.choice(made)
                    if view := choose.choice([None, *self.views(tensor)]):
                        tensor = view(tensor.detach())
                if isinstance(tensor, nn.Parameter):
                    child.register_parameter(name, tensor)
                elif any(tensor is each for each in made) or choose.random() < 0.3:
                    child.register_buffer(name, tensor)
                else:
                    child.register_parameter(name, nn.Parameter(tensor, choose.random() < 0.7))
                made.append(getattr(child, name))

    @staticmethod
    def views(tensor):
        half = max(len(tensor) // 2, 1)
        return [torch.detach, torch.t, lambda t: t[:half], lambda t: t[-half:], lambda t: t[:, ::2]]


def read(tensor):
    tensor.sum()


def compare_with_load_state_dict(seed, device):
    choose, make = random.Random(seed), functools.partial(Random, seed)
    on_meta, copies, has_hook, is_packed = (choose.random() < 0.4 for _ in range(4))
    torch.manual_seed(seed)
    source, expected = build(make, device), build(make, device)
    state = {k: v.contiguous() if is_packed else v for k, v in source.state_dict().items()}
    model = build(make, "meta" if on_meta else device)
    if not on_meta:
        model.load_state_dict(expected.state_dict())
        state.pop(choose.choice(list(state)))
    if has_hook:  # what it reads is written early
        model.m0.register_load_state_dict_post_hook(lambda module, _: read(module.a))
    before = model.state_dict(keep_vars=True)
    learns = [tensor.requires_grad for tensor in before.values()]

    mtier.publish("s", state, "ram" if device == "cpu" else "hbm", replace=True)
    mtier.attach("s", into=model, strict=False, copy=copies)
    expected.load_state_dict(state, strict=False)
    after = model.state_dict(keep_vars=True)
    assert all(after[name] is before[name] for name in before)
    assert [tensor.requires_grad for tensor in after.values()] == learns
    for number, name in enumerate(after):  # a write to each shows the ties
        assert_holds(model, expected.state_dict())
        for each in (model, expected):
            each.state_dict()[name].add_(number + 1)
    assert_holds(model, expected.state_dict())


@needs_torch("2.2")
def test_random_models_with_ties_end_as_after_load_state_dict(device):
    for seed in range(60 if device == "cpu" else 15):
        print("seed", seed)
        compare_with_load_state_dict(seed, device)


@pytest.mark.parametrize("copies", [False, True])
def test_a_tie_by_storage_must_agree_and_one_name_is_enough(copies):
    def make():
        model = nn.Sequential(nn.Linear(2, 3, bias=False), nn.Linear(3, 2, bias=False))
        model[1].weight = nn.Parameter(model[0].weight.data.t())
        return model

    weight, model = torch.randn(3, 2), make()
    mtier.publish("one", {"0.weight": weight})
    mtier.publish("unequal", {"0.weight": weight + 1, "1.weight": weight.t()})
    state = mtier.attach("one", into=model, copy=copies)
    assert (model[1].weight.data_ptr() != state["0.weight"].data_ptr()) == copies
    with refuses("tied"):
        mtier.attach("unequal", into=model, copy=copies)
    assert same(model[1].weight, weight.t())


class Converting(nn.Linear):
    """Version 1 kept its weight transposed and halved, under another name."""

    _version = 2

    def __init__(self):
        super().__init__(2, 3)
        self.loads = []
        self.register_load_state_dict_post_hook(Converting.after_load)

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version", 1) == 1 and f"{prefix}kernel" in state:
            state[f"{prefix}weight"] = state.pop(f"{prefix}kernel").t() * 2
        super()._load_from_state_dict(state, prefix, metadata, *rest)
        self.bias.data += 1

    def after_load(self, _):
        self.loads.append(self.weight.sum().item())
        self.transposed = self.weight.detach().t()

    def get_extra_state(self):
        return {"scale": getattr(self, "scale", 1)}

    def set_extra_state(self, state):
        self.scale = state["scale"]


def old_checkpoint():
    return {"0.kernel": torch.randn(2, 3), "0.bias": torch.randn(3), "0._extra_state": {"scale": 3}}


@pytest.mark.parametrize(("on_meta", "copies"), list(itertools.product([False, True], repeat=2)))
def test_a_modules_own_loading_logic_runs_once_and_sees_the_values(device, on_meta, copies):
    state, expected = old_checkpoint(), nn.Sequential(Converting())
    expected.load_state_dict(state)
    mtier.publish("s", state, "ram" if device == "cpu" else "hbm")
    model = build(lambda: nn.Sequential(Converting()), "meta" if on_meta else device)
    mtier.attach("s", into=model, copy=copies)
    assert all(map(same, model.parameters(), expected.parameters()))
    assert (model[0].loads, model[0].scale) == (pytest.approx(expected[0].loads), 3)
    assert model[0].transposed.data_ptr() == model[0].weight.data_ptr()


def test_a_weight_that_a_hook_only_read_still_costs_no_memory():
    mtier.publish("s", Converting())
    model = build(Converting, "meta")
    assert mtier.attach("s", into=model)["weight"].data_ptr() == model.weight.data_ptr()


@pytest.mark.parametrize("copies", [False, True])
@pytest.mark.parametrize(
    ("last", "cause"),
    [({}, r"nothing for '2\.weight'"), ({"2.weight": torch.ones(9)}, r"\(9,\) in the share")],
)
def test_a_refusal_takes_back_what_the_modules_logic_did(device, copies, last, cause):
    def make():
        return nn.Sequential(Converting(), nn.LazyLinear(2, False), nn.Linear(2, 2, False))

    mtier.publish("s", {**old_checkpoint(), "1.weight": torch.ones(2, 3), **last}, "ram")
    model = build(make, device)
    before = [(p.data_ptr(), p.clone()) for p in model[0].parameters()]
    with refuses(cause):
        mtier.attach("s", into=model, copy=copies)
    for parameter, (address, value) in zip(model[0].parameters(), before):
        assert (parameter.data_ptr(), same(parameter, value)) == (address, True)
    assert (model[0].loads, hasattr(model[0], "transposed")) == ([], False)
    assert model[0].get_extra_state() == {"scale": 1}
    assert model[1].has_uninitialized_params()


def test_missing_extra_state_is_an_error_only_if_strict():
    mtier.publish("s", nn.Linear(2, 3))
    with refuses("nothing for '_extra_state'"):
        mtier.attach("s", into=Converting())
    mtier.attach("s", into=Converting(), strict=False)


def linear():
    return nn.Linear(4, 4)


def pruned():
    return prune.identity(linear(), "weight")


KINDS = {
    "lazy": (linear, lambda: nn.LazyLinear(4)),
    "weight_norm": (lambda: nn.utils.weight_norm(linear()),) * 2,
    "renamed": (
        lambda: nn.utils.weight_norm(linear()),
        lambda: parametrizations.weight_norm(linear()),
    ),
    "spectral_norm": (lambda: nn.utils.spectral_norm(linear()),) * 2,
    "pruned": (pruned, pruned),
    "recurrent": (lambda: nn.LSTM(4, 4),) * 2,
}


@needs_torch("2.1")
@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize("start", ["cpu", "meta"])
@pytest.mark.parametrize("kind", KINDS)
def test_pytorchs_own_modules_load_as_they_do(kind, start):
    source, batch = KINDS[kind][0]().eval(), torch.randn(2, 4)
    mtier.publish("s", source)
    model = build(KINDS[kind][1], start).eval()
    mtier.attach("s", into=model)
    assert same(model(batch)[0], source(batch)[0])


@needs_torch("2.3")
def test_a_program_that_has_pytorch_swap_tensors_keeps_attributes_too():
    mtier.publish("s", source := linear())
    (model := linear()).weight.mark = 1
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        mtier.attach("s", into=model)
        assert torch.__future__.get_swap_module_params_on_conversion()
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    assert (model.weight.mark, same(model.weight, source.weight)) == (1, True)


@needs_torch("2.1")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_compiled_traced_and_scripted_forms_follow_the_model(device):
    batch, model = torch.randn(2, 4, device=device), build(linear, device)
    forms = [
        torch.compile(model, backend="aot_eager"),
        torch.jit.trace(model, batch),
        torch.jit.script(model),
    ]
    for into in (model, *forms[1:]):
        for form in forms:
            form(batch)
        mtier.publish("s", source := build(linear, device), "ram", replace=True)
        mtier.attach("s", into=into)
        assert all(same(form(batch), source(batch)) for form in forms)


def test_shared_memory_is_written_in_place():
    model, source = linear().share_memory(), linear()
    as_a_worker_has_it = model.weight.detach()
    mtier.publish("s", source)
    mtier.publish("half", linear().half())
    mtier.attach("s", into=model)
    with refuses("other processes.*copy=True"):
        mtier.attach("half", into=model)
    assert model.weight.is_shared()
    assert same(as_a_worker_has_it, source.weight)


@needs_torch("2.3")
def test_ddp_goes_on_reducing_gradients(tmp_path):
    mtier.publish("s", source := linear())
    mtier.publish("double", linear().double())
    distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        ddp, buckets = nn.parallel.DistributedDataParallel(linear()), []

        def reduce(_, bucket):
            buckets.append(bucket)
            (done := torch.futures.Future()).set_result(bucket.buffer())
            return done

        ddp.register_comm_hook(None, reduce)
        mtier.attach("s", into=ddp.module)
        with refuses("DDP.*copy=True"):
            mtier.attach("double", into=ddp.module)
        ddp(torch.ones(4)).sum().backward()
    finally:
        distributed.destroy_process_group()
    assert len(buckets) == 1
    assert_holds(ddp.module, source.state_dict())


def test_bitsandbytes_layers_get_the_shares_scales_or_refuse():
    import bitsandbytes as bnb

    def int8():
        return bnb.nn.Linear8bitLt(64, 64, has_fp16_weights=False).to("cpu")

    def four_bit():
        return bnb.nn.Linear4bit(64, 64, quant_type="nf4")

    source, model, batch = int8(), int8(), torch.randn(2, 64)
    mtier.publish("int8", source)
    mtier.attach("int8", into=model)
    assert same(model(batch), source(batch))

    source, model = four_bit(), four_bit()
    mtier.publish("float", source)
    mtier.attach("float", into=model)
    assert same(model.to("cpu")(batch), source.to("cpu")(batch))
    mtier.publish("nf4", four_bit().to("cpu"))
    with refuses("cannot load it"):
        mtier.attach("nf4", into=model)
    assert same(model(batch), source(batch))


def test_a_torchao_weight_that_cannot_take_plain_values_refuses():
    from torchao import quantization

    model, batch = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 32)), torch.randn(2, 32)
    mtier.publish("s", {name: value + 1 for name, value in values(model).items()})
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    expected = model(batch)
    with refuses("cannot take"):
        mtier.attach("s", into=model)
    assert same(model(batch), expected)


@pytest.mark.gpu
def test_a_model_on_two_devices_stays_there(gpu):
    model, source = nn.Sequential(linear(), linear().cuda()), nn.Sequential(linear(), linear())
    mtier.publish("s", source, "ram")
    mtier.attach("s", into=model)
    assert [layer.weight.device.type for layer in model] == ["cpu", "cuda"]
    assert_holds(model, source.state_dict())


def captured(function):
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad(), torch.cuda.graph(graph):
        function()
    return graph


@pytest.mark.gpu
@pytest.mark.parametrize("bank", ["ram", "hbm"])
def test_a_captured_graph_gets_the_new_weights_at_the_old_addresses(gpu, bank):
    model, source = linear().cuda(), linear()
    graph, address = captured(model.weight.cos), model.weight.data_ptr()
    mtier.publish("s", source, bank)
    mtier.publish("half", linear().half(), bank)
    mtier.attach("s", into=model)
    with refuses("CUDA graph.*copy=True"):
        mtier.attach("half", into=model)
    graph.reset()
    assert model.weight.data_ptr() == address
    assert same(model.weight, source.weight)
