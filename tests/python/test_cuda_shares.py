"""Shares of CUDA tensors, and in gpu banks."""

import copy
import pickle

import pytest
import torch
from torch import distributed, nn

import mtier
from tests.harness import MIB, until
from tests.python.samples import needs_torch, random, same
from tests.training.support import assert_same

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("bank", ["ram", "hbm", "ipc"])
def test_state_of_both_devices_is_viewed_in_its_bank_and_copied_anywhere(gpu, bank):
    host = {
        "w": random(300, 200),
        "t": random(6, 8).t(),
        "step": torch.tensor(3),
        "none": random(0),
    }
    weight = gpu.put(host["w"])
    mtier.publish("s", {**host, "w": weight, "tied": weight, "t": gpu.put(host["t"])}, bank)
    for device, on_gpu in ((None, bank != "ram"), ("cpu", False), ("cuda", True)):
        back = mtier.attach("s", device=device)
        assert back["tied"] is back["w"]
        assert {tensor.is_cuda for tensor in back.values()} == {on_gpu}
        assert all(same(back[name], tensor) for name, tensor in host.items())
    del back
    mtier.unpublish("s")
    until(lambda: not any(bank.leased_bytes for bank in mtier.banks()))


def test_publish_follows_the_current_stream(gpu):
    mtier.publish("s", {"w": gpu.put(torch.zeros(MIB)).fill_(2)})
    assert (mtier.attach("s")["w"] == 2).all()


def test_view_is_not_unmapped_under_a_queued_kernel(gpu):
    mtier.publish("s", {"w": torch.ones(MIB)}, "hbm")
    view, result = mtier.attach("s")["w"], gpu.put(torch.zeros(MIB))
    gate = gpu.hold()
    result.copy_(view)
    del view
    assert mtier.shares()[0].readers == 1
    gate.open()
    until(lambda: mtier.shares()[0].readers == 0)
    assert result.cpu().all()


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))


def step_with_optimizer(model, batch):
    optimizer = torch.optim.AdamW(model.parameters())
    model(batch).square().sum().backward()
    optimizer.step()


def step_by_hand_after_thawing(model, batch):
    model.requires_grad_().eval()(batch).square().sum().backward()
    for parameter in model.parameters():
        parameter.data -= parameter.grad


def step_with_given_gradients(model, _):
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    torch.optim.SGD(model.parameters(), lr=1).step()


def load_other_weights(model, _):
    model.load_state_dict({name: value + 1 for name, value in model.state_dict().items()})


def merge_an_adapter(model, _):
    model[0].weight.data += 1
    model[2].weight.data.view(-1)[:2].mul_(2)


def initialize(model, _):
    nn.init.constant_(model[0].weight, 2)
    with torch.no_grad():
        model[0].bias[0] = 1
        model[2].weight *= 2


def average_through_the_state_dict(model, _):
    for value in model.state_dict().values():
        value.copy_(value + 1)


@torch.no_grad()
def clear_a_row(model, _):
    model[0].weight[1].zero_()
    model[0].bias.view(2, -1)[0] += 1


def average_all_at_once(model, _):
    torch._foreach_mul_([parameter.detach() for parameter in model.parameters()], 0.5)
    torch.neg(model[0].weight.detach(), out=model[0].weight.data)


@pytest.mark.parametrize("bank", ["hbm", "ipc"])
@pytest.mark.parametrize(
    "write",
    [
        step_with_optimizer,
        pytest.param(step_by_hand_after_thawing, marks=needs_torch("2.1")),
        step_with_given_gradients,
        load_other_weights,
        merge_an_adapter,
        initialize,
        average_through_the_state_dict,
        average_all_at_once,
        clear_a_row,
    ],
)
def test_a_model_infers_on_views_and_trains_on_copies(gpu, bank, write):
    plain, batch = network().cuda(), torch.randn(4, 8).cuda()
    mtier.publish("s", plain, bank)
    with torch.device("meta"):
        model = network().requires_grad_(write is not step_by_hand_after_thawing)
    views = mtier.attach("s", into=model)
    assert same(model.eval()(batch), plain.eval()(batch))
    assert all(value.data_ptr() == views[k].data_ptr() for k, value in model.state_dict().items())
    del views
    for each in (model, plain):
        write(each.train(), batch)
    assert_same(model, plain)
    assert_same(mtier.attach("s"), network().state_dict())


@needs_torch("2.1")
def test_a_copy_that_one_stream_made_may_be_used_on_another(gpu):
    model, side = nn.Linear(8, 8, device="cuda"), gpu.stream()
    mtier.publish("s", model, "hbm")
    expected = mtier.attach("s", into=model)["weight"].sum().item()
    with torch.cuda.stream(side):
        model(torch.ones(8, device="cuda")).sum().backward()
    assert model.weight.sum().item() == expected


def attached(build):
    plain = build().cuda()
    mtier.publish("s", plain, "hbm")
    model = build().cuda()
    mtier.attach("s", into=model)
    return model, plain


def test_a_model_that_was_attached_in_training_mode_may_write_its_buffers_in_a_hook(gpu):
    model, plain = attached(lambda: nn.utils.spectral_norm(nn.Linear(8, 8)))
    batch = torch.randn(4, 8).cuda()
    assert same(model(batch), plain(batch))
    assert_same(model, plain)


@needs_torch("2.1")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_an_attached_model_can_be_compiled_scripted_and_pickled(gpu):
    (model, plain), batch = attached(network), torch.randn(4, 8).cuda()
    expected = plain.eval()(batch)
    assert same(torch.compile(model.eval(), fullgraph=True, backend="eager")(batch), expected)
    assert same(torch.jit.script(model)(batch), expected)
    assert b"mtier" not in pickle.dumps(model)


@needs_torch("2.6")
@pytest.mark.parametrize("init_sync", [False, True])
def test_ddp_copies_only_what_it_writes(gpu, tmp_path, init_sync):
    model, _ = attached(network)
    frozen = model.eval()[0].requires_grad_(False).weight
    addresses = frozen.data_ptr(), model[1].running_mean.data_ptr()
    distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        nn.parallel.DistributedDataParallel(model, init_sync=init_sync)(torch.ones(4, 8).cuda())
    finally:
        distributed.destroy_process_group()
    assert (frozen.data_ptr() != addresses[0]) == init_sync
    assert model[1].running_mean.data_ptr() != addresses[1]


@pytest.mark.parametrize("bank", ["hbm", "ipc"])
def test_writing_a_view_changes_it_and_its_ties_alone(gpu, bank):
    weight = torch.zeros(2, 3)
    mtier.publish("s", {"w": weight, "t": weight.t(), "other": torch.ones(2)}, bank)
    state = mtier.attach("s")
    row = state["w"][1]
    row += 1
    assert state["t"].tolist() == [[0, 1]] * 3
    assert type(state["w"]) is torch.Tensor
    assert not mtier.attach("s")["w"].any()
    for each in (
        copy.deepcopy(state),
        pickle.loads(pickle.dumps(state)),
        {"other": state["other"] + 0},
    ):
        assert (type(each["other"]), each["other"].tolist()) == (torch.Tensor, [1, 1])
    assert same(mtier.offload(state["other"], "ram").prefetch(), torch.ones(2))


@needs_torch("2.1")
def test_training_resumes_from_views_that_pytorch_assigned(gpu):
    plain, batch = network().cuda(), torch.randn(4, 8).cuda()
    optimizers = [torch.optim.AdamW(plain.parameters())]
    plain(batch).sum().backward()
    optimizers[0].step()
    mtier.publish("s", [plain, optimizers[0].state_dict()], "ipc")
    before, state, model = mtier.attach("s", device="cpu"), mtier.attach("s"), network()
    model.load_state_dict(state[0], assign=True)
    assert {type(parameter) for parameter in model.parameters()} == {nn.Parameter}
    optimizers.append(torch.optim.AdamW(model.parameters()))
    optimizers[1].load_state_dict(state[1])
    for each, optimizer in zip((plain, model.train()), optimizers):
        optimizer.zero_grad()
        each(batch).square().sum().backward()
        optimizer.step()
    assert_same(model, plain)
    assert_same(mtier.attach("s", device="cpu"), before)


def test_attaching_a_new_version_copies_nothing_and_frees_the_old(gpu):
    model, plain = attached(network)
    mtier.publish("s", plain, replace=True)
    torch.cuda.reset_peak_memory_stats()
    mtier.attach("s", into=model)
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()
    mtier.publish("s", {}, "ram", replace=True)
    del model
    until(lambda: not any(bank.leased_bytes for bank in mtier.banks() if bank.name == "hbm"))


def test_a_view_that_a_captured_graph_may_use_is_not_moved(gpu):
    (model, plain), graph = attached(network), torch.cuda.CUDAGraph()
    with torch.no_grad(), torch.cuda.graph(graph):
        model[0].weight.cos()
    for write in (lambda: mtier.attach("s", into=model), lambda: load_other_weights(model, None)):
        with pytest.raises(mtier.MTierInvalidArgumentError, match=r"reset\(\) on the graph"):
            write()
    graph.reset()
    assert_same(model, plain)


@needs_torch("2.3")
def test_views_and_a_parameters_data_can_be_compiled(gpu):
    (model, plain), state = attached(network), mtier.attach("s")

    def function(model, table, own):
        with torch.no_grad():
            own.add_(1)[0] = 0
            own[1] *= 2
        return own + model[0].weight.data @ model[0].weight.detach() + table.t()

    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    own = [nn.Parameter(torch.ones(8, device="cuda")) for _ in range(2)]
    assert same(
        compiled(model, state["0.weight"], own[0]), function(plain, plain[0].weight, own[1])
    )


@pytest.mark.parametrize("bank", ["ram", "hbm"])
def test_writing_the_view_of_a_shares_remote_tensor_leaves_the_share_alone(gpu, bank):
    mtier.publish("s", {"w": torch.ones(8)}, bank)
    remote = mtier.attach_remote("s")["w"]
    view = remote.as_tensor()
    view += 1
    assert view.tolist() == [2] * 8
    assert remote.prefetch().tolist() == [1] * 8
