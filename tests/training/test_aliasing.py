"""A streamed weight is still that weight, whatever views it."""

import concurrent.futures
import copy
import itertools
import sys
import warnings

import pytest
import torch
from torch import distributed, nn

import mtier
from tests.training.support import assert_same

pytestmark = pytest.mark.filterwarnings("error::mtier.MTierWarning")


def holding(tensor):
    return nn.ParameterList([nn.Parameter(tensor, requires_grad=False)])


def samples(argument, other):
    """Values for an argument after the first."""
    return {
        "Tensor": [other],
        "int": [0, 1, 2],
        "List[int]": [[2, 2], [1, 0], [16], [4, 2, 2], [0]],
        "bool": [False, True],
        "float": [0.5],
        "number": [2],
    }.get(str(argument.type), [None] if "Optional" in str(argument.type) else [])


def operators():
    """Those whose first argument is a tensor or a list of them, and that give one back."""
    names = sorted(n for n in torch._C._dispatch_get_all_op_names() if n.startswith("aten::"))
    for name in names:
        packet, _, overload = name.removeprefix("aten::").partition(".")
        operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
        schema = operator._schema
        kinds = [str(each.type) for each in (*schema.arguments[:1], *schema.returns[:1])]
        if len(kinds) == 2 and set(kinds) <= {"Tensor", "List[Tensor]"}:
            yield operator


def calls(operator):
    first, *rest = operator._schema.arguments
    needed = [each for each in rest if not each.has_default_value()]
    other = torch.arange(16.0).view(4, 4)
    for values in itertools.islice(itertools.product(*(samples(a, other) for a in needed)), 12):
        options = {argument.name: value for argument, value in zip(needed, values)}

        def call(weight, options=options):
            given = weight if str(first.type) == "Tensor" else [weight]
            torch.manual_seed(0)
            return operator(given, **copy.deepcopy(options))

        yield call


# Others may crash on arguments that make no sense, and cannot be told by their schemas to alias.
UNDECLARED = ("unsafe_", "dropout", "atleast_", "broadcast_", "meshgrid", "_to_size", "_as", "cast")


def may_alias(operator):
    name = operator._schema.name
    declared = any(result.alias_info is not None for result in operator._schema.returns)
    private = name.startswith("aten::_") and not (operator.is_view or "unsafe_view" in name)
    has_out = any(argument.is_out for argument in operator._schema.arguments)
    return (declared or any(part in name for part in UNDECLARED)) and not (private or has_out)


def outcome(call, weight):
    """Its results, and the weight after a write through each."""
    results = call(weight)
    results = results if isinstance(results, list) else [results]
    seen = [result.clone() for result in results]
    for result in results:
        result.zero_()
    return seen, weight.clone(), weight.stride()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_each_operator_that_may_view_or_write_does_so_as_in_pytorch(ram, mode):
    compared = set()
    for operator, shape in itertools.product(filter(may_alias, operators()), [(4, 4), (4, 2, 2)]):
        values = torch.arange(1.0, 17).view(shape).clone() / 32
        for call in calls(operator):
            with mode(), warnings.catch_warnings(action="ignore"):
                with torch.inference_mode(False):
                    plain = holding(values.clone())
                try:
                    expected = outcome(call, plain[0])
                except Exception:  # these arguments do not suit it
                    continue
                if any(t.layout is not torch.strided or t.is_nested for t in expected[0]):
                    continue
                with torch.inference_mode(False):
                    mtier.offload_weights(model := holding(values.clone()))
                if "resize" not in operator.name():  # which may leave new elements unset
                    assert_same(outcome(call, model[0]), expected, (operator,))
                compared.add(operator.name())
            break
    assert len(compared) > 250
    assert {"aten::view_as_complex", "aten::unsafe_chunk", "aten::t_", "aten::dropout"} <= compared


def test_a_weight_may_be_resized_or_be_an_output(ram, device):
    plain, model = (holding(torch.ones(4, 4, device=device)) for _ in "ab")
    mtier.offload_weights(model)
    for (weight,) in (plain, model):
        row = weight[1]
        weight.resize_(0)
        torch.mul(torch.ones(6, 4, device=device), 3, out=weight)
        row.add_(1)
    assert_same(model, plain)
    assert mtier.memory_allocated() == 6 * 4 * 4


def test_conjugated_views_stay_lazy(ram):
    plain = holding(torch.randn(4, 4, dtype=torch.complex64))
    mtier.offload_weights(model := copy.deepcopy(plain))
    for (weight,) in (plain, model):
        weight.conj()[0].add_(1j)
        weight.mH.imag[1].add_(2)
    assert_same([model, model[0].conj() @ model[0]], [plain, plain[0].conj() @ plain[0]])


def test_weights_over_one_storage_still_share_it_after_the_restore(ram, device):
    flat = torch.randn(20, device=device)
    model = nn.Linear(4, 4).eval()
    model.weight.data, model.bias.data = flat[:16].view(4, 4), flat[16:]
    model.register_buffer("transposed", model.weight.data.t())
    model.weight.mark = "kept"
    del flat
    weights = mtier.offload_weights(model)
    assert mtier.memory_allocated() == 20 * 4
    model.transposed[0] = 7
    assert model.weight[:, 0].tolist() == [7] * 4
    weights.restore()
    tensors = model.weight, model.bias, model.transposed
    assert len({tensor.untyped_storage().data_ptr() for tensor in tensors}) == 1
    assert [tensor.requires_grad for tensor in tensors] == [True, True, False]
    assert vars(model.weight) == {"mark": "kept"}


def test_a_view_from_before_is_still_a_view(ram, device):
    model = holding(torch.zeros(4, 4, device=device))
    row = model[0].detach()[1]
    with pytest.warns(mtier.MTierWarning, match="another tensor views"):
        mtier.offload_weights(model)
    model[0].add_(1)
    row.mul_(3)
    del row
    model[0].add_(1)
    assert model[0][:2].tolist() == [[2] * 4, [4] * 4]
    assert model[0].paged.memory is None


def test_a_view_outlasts_a_restore_and_a_second_offload(ram, device):
    model = holding(torch.zeros(4, 4, device=device))
    weights, view = mtier.offload_weights(model), model.state_dict()["0"]
    weights.restore()
    with pytest.warns(mtier.MTierWarning, match="another tensor views"):
        mtier.offload_weights(model)
    view.add_(1), model[0].mul_(3), view.add_(1)
    assert (view.sum(), model[0].sum()) == (64, 64)
    del view
    assert model[0].add_(1).paged.memory is None


def test_a_cast_under_autocast_is_a_copy(ram):
    model = holding(torch.zeros(4, 4))
    mtier.offload_weights(model)
    with torch.autocast("cpu"):
        first, second = model[0].bfloat16(), model[0].bfloat16()
    first.add_(5)
    model[0].add_(1)
    assert [t.unique().item() for t in (first, second, model[0])] == [5, 0, 1]


def test_a_write_to_a_weight_from_a_share_is_this_models_own(bank, device):
    mtier.publish("base", holding(torch.zeros(4, 4)))
    model = holding(torch.empty(4, 4, device="meta"))
    mtier.offload_weights(model, share="base", device=device)
    model[0][1].add_(1)
    assert (model[0].sum().item(), mtier.attach("base")["0"].sum().item()) == (4, 0)


def test_a_share_must_have_the_frozen_weights_but_not_the_adapters(ram):
    mtier.publish("base", nn.Sequential(nn.Linear(4, 4)))
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).requires_grad_(False)
    before = copy.deepcopy(model)
    with pytest.raises(mtier.MTierInvalidArgumentError, match=r"nothing for '1\.weight'"):
        mtier.offload_weights(model, share="base")
    assert_same(model, before)
    assert mtier.offload_weights(before, share="base", strict=False).size == 2 * 64
    model[1].requires_grad_()
    assert mtier.offload_weights(model, share="base").size == 64
    assert_same(model, before)


def test_a_weight_whose_address_was_taken_stays_there(ram, device):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).to(device).eval()
    mtier.offload_weights(model)
    with pytest.warns(mtier.MTierWarning, match="address"):
        address = model[0].weight.data_ptr()
    model(torch.ones(4, device=device))
    alias = torch.from_dlpack(model[0].weight)
    assert alias.fill_(2).data_ptr() == address
    assert model[0].weight.sum() == 32


def test_an_ordinary_tensor_may_take_it_as_its_data(ram, device):
    mtier.offload_weights(model := holding(torch.ones(4, 4, device=device)))
    other = torch.empty(0, device=device)
    other.data = model.state_dict()["0"]
    model[0].add_(1), other.mul_(3)
    assert (type(other), other.sum().item()) == (torch.Tensor, 96)
    del other
    assert model[0].add_(1).sum() == 112
    assert model[0].paged.memory is None


def test_native_code_that_takes_its_address_is_told_what_to_do(ram):
    mtier.offload_weights(model := holding(torch.ones(4, 4)))
    with pytest.raises(RuntimeError, match="exclude="):
        torch._C.TensorBase.data_ptr(model[0])


def test_a_collective_writes_it(ram, tmp_path):
    mtier.offload_weights(model := holding(torch.zeros(4, 4)))
    distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        distributed.all_gather(list(model.state_dict().values()), torch.ones(4, 4))
    finally:
        distributed.destroy_process_group()
    assert model[0].sum() == 16


def test_no_write_is_lost_while_another_thread_reads(ram):
    model = nn.ParameterList(nn.Parameter(torch.zeros(4, 4), False) for _ in "ab")
    mtier.offload_weights(model)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            writing = thread.submit(lambda: [model[0].add_(1) for _ in range(300)])
            while not writing.done():
                model[1].sum()
    finally:
        sys.setswitchinterval(interval)
    assert model[0].unique().tolist() == [len(writing.result())]


def test_data_has_a_version_of_its_own_and_a_copy_is_a_parameter(ram):
    mtier.offload_weights(model := holding(torch.ones(4, 4)))
    x = torch.ones(4, requires_grad=True)
    loss = (model[0] @ x).sum()
    model[0].data.mul_(2)
    loss.backward()
    assert x.grad.tolist() == [8] * 4
    assert isinstance(copy.copy(model[0]), nn.Parameter)
