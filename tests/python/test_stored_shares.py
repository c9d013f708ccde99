"""Shares in disk and dpu banks, whose tensors are read on first use."""

import collections
import copy
import gc
import io
import os
import signal

import pytest
import torch
from torch.utils import _pytree

import mtier
from tests.harness import MIB, until
from tests.python.samples import LAYOUTS, random, same


@pytest.fixture(params=["disk", "dpu"])
def stored(request, connect, disk):
    return connect(
        disk if request.param == "disk" else request.getfixturevalue("agent").bank_spec()
    )


def model():
    net = torch.nn.Sequential(torch.nn.Embedding(50, 8), torch.nn.Linear(8, 50))
    net[1].weight = net[0].weight
    return net


def damage(directory, tensor):
    (path,) = directory.glob("*.share")
    with path.open("r+b", buffering=0) as file:
        os.pwrite(file.fileno(), b"\xff" * 4, file.readall().index(tensor.numpy().tobytes()))
        os.fsync(file.fileno())


def test_every_layout_and_plain_value_comes_back(stored):
    tensors = {name: arrange(random(4, 6, 8, 10)) for name, arrange in LAYOUTS.items()}
    mtier.publish("s", {"tensors": tensors, "more": [(tensors["empty"], 1.5), {3: None}]})
    state = mtier.attach("s")
    assert all(same(state["tensors"][name], tensor) for name, tensor in tensors.items())
    assert state["more"][0][1:] == (1.5,)
    assert state["more"][1] == {3: None}
    assert state["more"] is state["more"]
    mtier.publish("bare", [torch.ones(3)])
    assert mtier.attach("bare")[0].tolist() == [1, 1, 1]


def saved(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()))


WAYS_OUT = {
    "get": lambda state: state.get("w"),
    "values": lambda state: next(iter(state.values())),
    "items": lambda state: next(iter(state.items()))[1],
    "pop": lambda state: state.pop("w"),
    "popitem": lambda state: state.popitem()[1],
    "setdefault": lambda state: state.setdefault("w"),
    "dict": lambda state: dict(state)["w"],
    "unpacking": lambda state: {**state}["w"],
    "union": lambda state: (state | {})["w"],
    "other union": lambda state: ({} | state)["w"],
    "copy": lambda state: state.copy()["w"],
    "deepcopy": lambda state: copy.deepcopy(state)["w"],
    "torch.save": lambda state: saved(state)["w"],
    "pytree": lambda state: _pytree.tree_flatten(state)[0][0],
}


@pytest.mark.parametrize("kind", [dict, collections.OrderedDict])
def test_each_way_out_of_the_dict_gives_the_tensor(stored, kind):
    tensor = random(5)
    mtier.publish("s", kind(w=tensor))
    assert "not read yet" in repr(mtier.attach("s"))
    for name, way in WAYS_OUT.items():
        assert same(way(mtier.attach("s")), tensor), name


def test_a_model_and_its_optimizer_resume_with_their_ties(stored):
    net = model()
    optimizer = torch.optim.AdamW(net.parameters())
    net(torch.arange(4)).sum().backward()
    optimizer.step()
    mtier.publish("s", {"model": net, "optimizer": optimizer.state_dict()})
    with torch.device("meta"):
        resumed = model()
    state = mtier.attach("s", into={"model": resumed})
    assert resumed[1].weight is resumed[0].weight
    again = torch.optim.AdamW(resumed.parameters())
    again.load_state_dict(state["optimizer"])
    for each, own in ((net, optimizer), (resumed, again)):
        own.zero_grad()
        each(torch.arange(4)).sum().backward()
        own.step()
    assert all(map(same, resumed.parameters(), net.parameters()))


def test_a_tensor_first_used_in_inference_mode_is_an_ordinary_one(stored):
    mtier.publish("s", {"w": torch.ones(3)})
    state = mtier.attach("s")
    with torch.inference_mode():
        assert not state["w"].is_inference()


def test_a_reader_keeps_its_version_until_it_has_read_it(stored):
    mtier.publish("s", {"w": torch.zeros(MIB)})
    old = mtier.attach("s")
    mtier.publish("s", {"w": torch.ones(MIB)}, replace=True)
    assert mtier.attach("s", device="cpu")["w"].all()
    mtier.unpublish("s")
    assert not old["w"].any()
    gc.collect()
    until(lambda: mtier.banks()[0].leased_bytes == 0, "the share's room to be free")


def test_a_forked_child_is_told_to_attach_for_itself(stored):
    mtier.publish("s", {"early": torch.ones(3), "late": torch.ones(4)})
    state = mtier.attach("s")
    state["early"]
    if (child := os.fork()) == 0:
        try:
            with pytest.raises(mtier.MTierInvalidArgumentError, match="before the fork"):
                state["late"]
            os._exit(int(state["early"].sum() + mtier.attach("s")["late"].sum()))
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


@pytest.mark.parametrize("bank", ["ssd", "ram"])
def test_damage_is_to_one_tensor_and_a_restart_loses_nothing(connect, disk, tmp_path, bank):
    daemon = connect("name=ram,kind=host,size=2MiB,reserve=0,overflow=ssd", disk)
    tensors = {"a": torch.randn(9), "b": torch.randn(9), "c": torch.randn(MIB)}
    mtier.publish("s", tensors, bank)
    daemon.stop(signal.SIGKILL)
    damage(tmp_path / "ssd", tensors["b"])
    daemon.start()
    state = mtier.attach("s")
    with pytest.raises(mtier.MTierDataLossError, match="checksum"):
        state.pop("b")
    assert list(state) == ["a", "b", "c"]
    assert same(state["a"], tensors["a"])
    assert same(state["c"], tensors["c"])
