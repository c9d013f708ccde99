"""Publishing and attaching within one process."""

import collections
import concurrent.futures
import copy
import os
import threading
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import nn

import mtier
from tests.ctl.support import ctl
from tests.harness import MIB, PATIENCE, thread_names, until
from tests.python.samples import DTYPES, LAYOUTS, needs_torch, random, same

pytestmark = pytest.mark.usefixtures("daemon")


def leased():
    return mtier.banks()[0].leased_bytes


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(10, 4)
        self.norm = nn.BatchNorm1d(4)
        self.rnn = nn.GRU(4, 4)
        self.head = nn.Linear(4, 10, bias=False)
        self.head.weight = self.embed.weight
        self.norm.bias.requires_grad_(False)
        self.register_buffer("scale", torch.rand(4), persistent=False)

    def forward(self, tokens):
        return self.head(self.rnn(self.norm(self.embed(tokens)) * self.scale)[0])


def on_meta(make=Tied):
    with torch.device("meta"):
        return make()


def test_every_dtype_and_layout_comes_back_as_a_view_or_a_copy():
    state = {
        f"{dtype}.{name}": arrange(random(4, 6, 8, 10, dtype=dtype))
        for dtype in DTYPES
        for name, arrange in LAYOUTS.items()
    }
    state["conjugate"] = torch.randn(3, dtype=torch.complex64).conj()
    mtier.publish("all", state)
    for back in (mtier.attach("all"), mtier.attach("all", device="cpu")):
        assert list(back) == list(state)
        assert [name for name in state if not same(back[name], state[name])] == []
        assert back["torch.float32.channels_last"].is_contiguous(memory_format=torch.channels_last)


def test_plain_values_and_containers_round_trip():
    state = {
        "numbers": [0, -1, 2**80, 0.1, -0.0, float("inf"), True, 1 - 2j, np.int32(7)],
        "text": ("", "é\0\n\udcff", b"\x00\xff", None),
        7: {(1, "a"): [], None: {}, 2.5: (), "7": torch.ones(2), 7: torch.zeros(2)},
        "tensor": {"tensor": "not one"},
        "a.b": torch.ones(1),
        "a": {"b": torch.zeros(1), "\0\udcff": torch.ones(3)},
    }
    mtier.publish("plain", state)
    back = mtier.attach("plain")
    assert repr(back) == repr(state).replace(repr(np.int32(7)), "7")
    mtier.publish("list", [torch.ones(1), float("nan")])
    assert repr(mtier.attach("list")) == "[tensor([1.]), nan]"
    mtier.publish("nothing", {})
    assert mtier.attach("nothing") == {}


class Point(NamedTuple):
    x: object
    y: object


def test_containers_come_back_as_the_standard_kind_that_they_were(any_bank):
    state = {
        "ordered": collections.OrderedDict(b=1, a=collections.Counter([3, 3, (1, 2)])),
        "lists": collections.defaultdict(list, {Point(0, 1): [torch.ones(1)]}),
        "point": Point(torch.ones(1), torch.Size([2, 3])),
        "plain": {"t": (1,)},
    }
    mtier.publish("s", state)
    back = mtier.attach("s")
    assert repr([back[key] for key in state]) == repr(list(state.values()))
    assert [type(back[key]) for key in state] == list(map(type, state.values()))
    assert back["lists"]["new"] == []


def test_a_class_that_cannot_be_found_gives_way_to_the_nearest_standard_one():
    class Local(NamedTuple):
        a: int

    mtier.publish("s", [Local(1), collections.UserDict(a=1), collections.defaultdict(lambda: 1)])
    assert repr(mtier.attach("s")) == "[Local(a=1), {'a': 1}, {}]"


def test_a_state_dict_keeps_the_versions_of_its_modules(any_bank):
    norm = nn.BatchNorm1d(2)
    for state in (norm, norm.state_dict()):
        mtier.publish("s", state, replace=True)
        back = mtier.attach("s")
        for each in (back, copy.deepcopy(back)):
            assert isinstance(each, collections.OrderedDict)
            assert each._metadata == {"": {"version": 2}}
    back.move_to_end("weight")
    assert same(back.popitem()[1], norm.weight)
    assert same(back.copy().popitem(last=False)[1], norm.bias)
    del back["num_batches_tracked"]  # which version 1 did not have
    with pytest.raises(RuntimeError, match=r"Missing.*num_batches_tracked"):
        norm.load_state_dict(back)


def test_a_pulled_state_dict_is_a_plain_safetensors_file(daemon, tmp_path):
    safetensors = pytest.importorskip("safetensors")
    state, path = nn.BatchNorm1d(2).state_dict(), tmp_path / "model.safetensors"
    mtier.publish("s", state)
    for arguments in (("pull", "s", path), ("push", path, "again")):
        assert ctl(*arguments, env={"MTIER_SOCKET": str(daemon.socket)}).returncode == 0
    with safetensors.safe_open(path, "pt") as file:
        assert set(file.keys()) == set(state)
        assert file.metadata()["format"] == "pt"
        assert "mtier.tree" not in file.metadata()
    assert mtier.attach("again")._metadata == state._metadata


def test_optimizer_and_scheduler_resume_from_their_state_dicts():
    def make():
        torch.manual_seed(0)
        model = nn.Linear(4, 4)
        optimizer = torch.optim.AdamW(model.parameters())
        return model, optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])

    def step(model, optimizer, scheduler):
        model(torch.ones(4)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()

    first, second = make(), make()
    step(*first)
    mtier.publish("run", [each.state_dict() for each in first])
    for each, state in zip(second, mtier.attach("run")):
        each.load_state_dict(state)
    for _ in range(3):
        step(*first)
        step(*second)
    assert torch.equal(first[0].weight, second[0].weight)


def test_tied_tensors_are_stored_once_and_stay_tied():
    weight = torch.randn(512, 512)
    mtier.publish("tied", {"a": weight, "b": weight.detach(), "t": weight.t(), "row": weight[0]})
    assert mtier.shares()[0].size_bytes < 1.1 * MIB
    for back in (mtier.attach("tied"), mtier.attach("tied", device="cpu")):
        assert back["a"] is back["b"]
        assert back["t"].data_ptr() == back["a"].data_ptr()
        assert torch.equal(back["t"], weight.t())
        assert torch.equal(back["row"], weight[0])


def test_readers_write_changes_only_its_own_attachment():
    mtier.publish("s", {"w": torch.ones(MIB)})
    first, second = mtier.attach("s"), mtier.attach("s")
    first["w"].zero_()
    assert second["w"].all()
    assert mtier.attach("s")["w"].all()
    assert mtier.memory_allocated() == 0


def test_model_on_meta_takes_the_share_without_a_copy():
    model = Tied().eval()
    mtier.publish("model", model)
    empty = on_meta().eval()
    state = mtier.attach("model", into=empty)
    assert set(state) == {*model.state_dict(), "scale"}
    assert empty.head.weight is empty.embed.weight
    assert empty.embed.weight.data_ptr() == state["embed.weight"].data_ptr()
    assert (empty.norm.weight.requires_grad, empty.norm.bias.requires_grad) == (True, False)
    assert "scale" not in empty.state_dict()
    assert torch.equal(empty(torch.arange(5)), model(torch.arange(5)))


def test_one_name_is_enough_for_a_tie_and_two_must_agree():
    state = {**Tied().state_dict(), "scale": torch.ones(4)}
    head = state.pop("head.weight")
    mtier.publish("one", state)
    mtier.publish("equal", {**state, "head.weight": head.clone()})
    mtier.publish("unequal", {**state, "head.weight": head + 1})
    for name in ("one", "equal"):
        mtier.attach(name, into=(model := on_meta()))
        assert model.head.weight is model.embed.weight
    with pytest.raises(mtier.MTierInvalidArgumentError, match="tied"):
        mtier.attach("unequal", into=on_meta())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda state: state.pop("scale"), "'scale', which would be left on meta"),
        (lambda state: state.update(scale=torch.ones(5)), r"\(5,\) in the share and \(4,\)"),
    ],
)
def test_model_that_does_not_fit_is_left_as_it_was(change, cause):
    state = {**Tied().state_dict(), "scale": torch.ones(4)}
    change(state)
    mtier.publish("model", state)
    model = on_meta()
    with pytest.raises(mtier.MTierInvalidArgumentError, match=cause):
        mtier.attach("model", into=model)
    assert all(parameter.is_meta for parameter in model.parameters())


def test_unless_strict_tensors_that_have_values_may_be_missing_but_not_all_of_them():
    mtier.publish("base", {"weight": torch.ones(2, 2)})
    model = nn.Linear(2, 2)
    bias = model.bias
    with pytest.raises(mtier.MTierInvalidArgumentError, match=r"'bias'.*strict=False"):
        mtier.attach("base", into=model)
    mtier.attach("base", into=model, strict=False)
    assert model.bias is bias
    assert model.weight.all()
    with pytest.raises(mtier.MTierInvalidArgumentError, match=r"'0\.weight'.*it has 'weight'"):
        mtier.attach("base", into=nn.Sequential(model), strict=False)


def test_modules_inside_a_dict_are_filled_by_key_with_their_extra_state():
    class Counting(nn.Linear):
        count = 0

        def get_extra_state(self):
            return {"count": self.count}

        def set_extra_state(self, state):
            self.count = state["count"]

    model, empty = Counting(2, 2), on_meta(lambda: Counting(2, 2))
    model.count = 5
    mtier.publish("run", {"model": model, "step": 3})
    assert mtier.attach("run", into={"model": empty})["step"] == 3
    assert empty.count == 5
    assert torch.equal(empty.weight, model.weight)


def test_replace_swaps_the_name_and_readers_keep_their_version():
    mtier.publish("s", {"w": torch.full((MIB,), 1.0)})
    old = mtier.attach("s")["w"]
    with pytest.raises(mtier.MTierAlreadyExistsError, match="replace=True"):
        mtier.publish("s", {})
    mtier.publish("s", {"w": torch.full((MIB,), 2.0)}, replace=True)
    assert (old.unique().item(), mtier.attach("s")["w"].unique().item()) == (1, 2)
    assert leased() == 8 * MIB
    del old
    until(lambda: leased() == 4 * MIB)


def test_versions_increase_and_a_reader_may_wait_for_a_later_one(any_bank):
    first = mtier.publish("s", {"n": 1})
    assert mtier.shares()[0].version == first
    with pytest.raises(mtier.MTierNotFoundError, match="newer"):
        mtier.attach("s", newer_than=first)
    with pytest.raises(mtier.MTierTimeoutError):
        mtier.attach("s", timeout=0.05, newer_than=first)
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(mtier.attach, "s", PATIENCE, newer_than=first)
        assert mtier.publish("s", {"n": 2}, replace=True) > first
        assert waiting.result() == {"n": 2}
    for bad in (-1, 1.5, "1", 1 << 64):
        with pytest.raises(mtier.MTierInvalidArgumentError, match="Give a version"):
            mtier.attach("s", newer_than=bad)


def test_a_replaced_share_stays_in_its_bank_unless_another_is_named(connect, disk):
    connect("name=ram,kind=host,size=16MiB,reserve=0", disk)
    for bank, expected in ((None, "ram"), ("ssd", "ssd"), (None, "ssd"), ("ram", "ram")):
        mtier.publish("s", {"w": torch.ones(3)}, bank, replace=True)
        assert [share.bank for share in mtier.shares()] == [expected]


def test_listing_counts_readers_and_unpublishing_leaves_them_their_data():
    mtier.publish("s", {"w": torch.ones(MIB)}, "ram", public=True)
    described = mtier.ShareInfo("s", "ram", 0, 4 * MIB, os.getuid(), 0, public=True, keep=True)
    assert mtier.shares() == [described]
    row = mtier.attach("s")["w"][5:9]
    assert mtier.shares()[0].readers == 1
    mtier.unpublish("s")
    assert mtier.shares() == []
    for use in (mtier.attach, mtier.unpublish):
        with pytest.raises(mtier.MTierNotFoundError, match='"s"'):
            use("s")
    assert row.sum() == 4
    del row
    until(lambda: leased() == 0)


def test_copies_do_not_hold_the_share():
    mtier.publish("s", {"w": torch.ones(8)})
    own = mtier.attach("s", device="cpu")
    assert mtier.shares()[0].readers == 0
    assert copy.deepcopy(own)["w"].all()


def test_timeout_waits_for_the_publisher():
    for timeout in (0, 0.05):
        with pytest.raises(mtier.MTierTimeoutError, match="late"):
            mtier.attach("late", timeout=timeout)

    def publish_when_awaited():
        until(lambda: "mtier-call" in thread_names())
        mtier.publish("late", {"n": 1})

    publisher = threading.Thread(target=publish_when_awaited)
    publisher.start()
    assert mtier.attach("late", timeout=float("inf")) == {"n": 1}
    publisher.join()


@pytest.mark.parametrize(
    "name", ["a b", " a", "..", ".", "v1.2.pt", "模型", "می\u200cشود", "x" * 255, "%s"]
)
def test_any_printable_name_works(name):
    mtier.publish(name, {"n": 1})
    assert [share.name for share in mtier.shares()] == [name]
    assert mtier.attach(name) == {"n": 1}
    assert mtier.attach(f"{os.getuid()}/{name}") == {"n": 1}


@pytest.mark.parametrize(
    "name",
    ["", "x" * 256, "x" * 10**6, "a\nb", "a\0b", "\x1b[2J", "\udcff", "a/b", "../../x", 7, None],
    ids=lambda name: ascii(name)[:20],
)
def test_bad_name_is_refused_and_holds_nothing(name):
    with pytest.raises(mtier.MTierInvalidArgumentError) as refusal:
        mtier.publish(name, {"w": torch.ones(1)})
    assert "\x1b" not in str(refusal.value)
    assert len(str(refusal.value)) < 1000
    assert mtier.shares() == []
    until(lambda: leased() == 0)


def endless():
    itself = []
    itself.append(itself)
    return itself


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ({"a": [1, {2}]}, r"'a\.1' is a set"),
        ({"f": len}, "nothing is pickled"),
        ({torch.ones(1): 1}, "is a Tensor"),
        ({"w": torch.empty(1, device="meta")}, "'w' is on the device meta"),
        (endless(), "64 levels"),
        ({"text": "x" * (33 * MIB)}, "32.0 MiB"),
    ],
    ids=range(6),
)
def test_what_cannot_be_stored_is_named(value, cause):
    with pytest.raises(mtier.MTierInvalidArgumentError, match=cause):
        mtier.publish("s", value)
    assert mtier.shares() == []
    until(lambda: leased() == 0)


@needs_torch("2.5")
def test_dtensor_is_refused(tmp_path):
    from torch import distributed
    from torch.distributed.tensor import DeviceMesh, DTensor, Shard

    distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        sharded = DTensor.from_local(torch.ones(2), DeviceMesh("cpu", [0]), [Shard(0)])
        with pytest.raises(mtier.MTierInvalidArgumentError, match="to_local"):
            mtier.publish("s", {"w": sharded})
    finally:
        distributed.destroy_process_group()


def test_share_that_does_not_fit_leaves_the_old_version():
    mtier.publish("s", {"w": torch.ones(40 * MIB)})
    with pytest.raises(mtier.MTierOutOfMemoryError, match="share"):
        mtier.publish("s", {"w": torch.zeros(40 * MIB)}, replace=True)
    assert mtier.attach("s")["w"].all()


def test_ten_thousand_tensors():
    state = collections.OrderedDict((f"layer.{i}", torch.full((3,), i)) for i in range(10_000))
    mtier.publish("many", state)
    assert torch.equal(torch.stack(list(mtier.attach("many").values()))[:, 2], torch.arange(10_000))


def test_share_that_is_not_kept_outlives_a_visit_to_another_daemon(daemon, connect):
    mtier.publish("s", {"w": torch.ones(3)}, keep=False)
    connect("kind=host,size=16MiB")
    mtier.connect(daemon.socket)
    assert mtier.attach("s")["w"].sum() == 3


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_layers_in_checkpoint_wrappers_are_attached(device):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    def make():
        return nn.Sequential(checkpoint_wrapper(nn.Linear(2, 2)), nn.Linear(2, 2))

    published = make()
    mtier.publish("s", published)
    with torch.device(device):
        model = make()
    mtier.attach("s", into=model)
    assert all(map(same, model.parameters(), published.parameters()))
