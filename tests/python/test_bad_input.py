"""Each mistake gives a typed error that names it, and costs no tensor."""

import warnings

import pytest
import torch

import mtier
from tests.harness import run_python


class Tagged(torch.Tensor):
    pass


def without_memory(view=lambda t: t):
    tensor = torch.ones(4, 4)
    viewed = view(tensor)
    tensor.untyped_storage().resize_(0)
    return viewed


UNMOVABLE = {
    "torch.Tensor": lambda: [1, 2],
    "sparse_coo": lambda: torch.eye(3).to_sparse(),
    "sparse_csr": lambda: torch.eye(3).to_sparse_csr(),
    "nested": lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]),
    "quantized": lambda: torch.quantize_per_tensor(torch.ones(3), 0.1, 0, torch.qint8),
    "meta": lambda: torch.empty(3, device="meta"),
    "Tagged": lambda: torch.ones(3).as_subclass(Tagged),
    "UninitializedParameter": torch.nn.UninitializedParameter,
    "no memory": without_memory,
    "storage was freed": lambda: without_memory(lambda t: t[2:]),
}


@pytest.mark.parametrize("cause", UNMOVABLE)
def test_what_has_no_plain_bytes_is_refused(daemon, cause):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tensor = UNMOVABLE[cause]()
    remote = mtier.offload(torch.ones(4, 4))
    for use in (mtier.offload, remote.copy_from, remote.prefetch):
        with pytest.raises(mtier.MTierInvalidArgumentError, match=cause):
            use(tensor)
    assert remote.prefetch().sum() == 16
    assert mtier.memory_allocated() == 0


def test_tensor_inside_vmap_is_refused(daemon):
    with pytest.raises(mtier.MTierInvalidArgumentError, match="vmap"):
        torch.vmap(mtier.offload)(torch.ones(2, 3))


@pytest.mark.parametrize("non_blocking", [False, True])
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"dst_tensor": torch.zeros(3, 2)}, r"shape \(3, 2\).*shape \(2, 3\)"),
        ({"dst_tensor": torch.zeros(6)}, r"shape \(6,\)"),
        ({"dst_tensor": torch.zeros(2, 3, dtype=torch.int32)}, "int32.*float32"),
        ({"dst_tensor": torch.zeros(3).expand(2, 3)}, "share memory"),
        ({"dst_tensor": torch.zeros(2, 3), "device": "cuda:99"}, "cuda:99"),
        ({"device": "cuda:99"}, "cuda:99"),
        ({"device": "meta"}, "meta"),
        ({"device": "gpu"}, "not a device"),
        ({"stream": 7}, "torch.cuda.Stream"),
    ],
)
def test_wrong_destination_is_refused_and_the_data_stays(daemon, arguments, cause, non_blocking):
    remote = mtier.offload(torch.ones(2, 3))
    with pytest.raises(ValueError, match=cause) as refusal:
        remote.prefetch(**arguments, non_blocking=non_blocking)
    assert isinstance(refusal.value, mtier.MTierInvalidArgumentError)
    assert not arguments.get("dst_tensor", torch.zeros(1)).any()
    assert remote.prefetch().sum() == 6


def test_one_wrong_destination_stops_the_whole_batch(daemon):
    remotes = mtier.offload_many([torch.ones(2), torch.ones(3)])
    first = torch.zeros(2)
    for targets in ([first, torch.zeros(4)], [first], {"a": first, "b": first}):
        with pytest.raises(mtier.MTierInvalidArgumentError):
            mtier.prefetch_many(remotes, targets)
    assert not first.any()
    assert [tensor.sum() for tensor in mtier.prefetch_many(remotes)] == [2, 3]


@pytest.mark.parametrize("bank", [1, -1, 2**70, "rom", "\x1b[2J", "\udcff"])
def test_unknown_bank_lists_the_banks(daemon, bank):
    for use in (
        mtier.memory_available,
        mtier.memory_allocated,
        lambda b: mtier.allocate(1, None, b),
    ):
        with pytest.raises(mtier.MTierNotFoundError, match='0 "ram"') as refusal:
            use(bank)
        assert isinstance(refusal.value, mtier.MTierInvalidArgumentError)
        assert "\x1b" not in str(refusal.value)


@pytest.mark.parametrize(
    "mistake",
    [
        *(
            lambda b=b: mtier.offload(torch.ones(1), b)
            for b in ("", "ram\0", True, 0.0, "r" * 10**6)
        ),
        *(lambda d=d: mtier.offload(torch.ones(1), dtype=d) for d in (torch.int8, "bfloat16")),
        *(lambda d=d: mtier.allocate(d) for d in (-1, (2, -3), 1.5, "3", None, (2**40, 2**40))),
        *(lambda n=n: mtier.reserve(n) for n in (-1, 1.5, True, "much", "25%", 2**64)),
        *(lambda t=t: mtier.allocate(1).wait(t) for t in (-1, "1", float("nan"))),
        lambda: mtier.allocate(1, dtype=float),
        lambda: mtier.offload_many(torch.ones(3)),
        lambda: mtier.prefetch_many([torch.ones(3)]),
        lambda: mtier.connect(3),
        lambda: mtier.connect(""),
    ],
)
def test_wrong_argument_is_refused_in_a_few_words(daemon, mistake):
    with pytest.raises(mtier.MTierInvalidArgumentError) as refusal:
        mistake()
    assert len(str(refusal.value)) < 500
    assert mtier.is_available()


def test_no_daemon_names_the_socket_and_how_to_start_one(connect, monkeypatch, tmp_path):
    monkeypatch.setenv("MTIER_SOCKET", str(tmp_path / "absent.sock"))
    assert not mtier.is_available()
    with pytest.raises(mtier.MTierServiceUnavailableError, match=r"absent\.sock.*mtierctl run"):
        mtier.offload(torch.ones(1))
    connect("kind=host,size=16MiB")
    with pytest.raises(mtier.MTierServiceUnavailableError):
        mtier.connect()
    assert mtier.is_available()


def test_missing_library_fails_at_the_first_call_and_not_at_import():
    program = "import mtier; assert not mtier.is_available(); mtier.banks()"
    ran = run_python(program, MTIER_LIB_PATH="/absent/libmtier.so")
    assert b"MTierNotInitializedError: cannot load libmtier: /absent/libmtier.so" in ran.stderr


def test_errors_share_one_base():
    errors = [getattr(mtier, name) for name in mtier.__all__ if name.endswith("Error")]
    assert len(errors) >= 10
    assert all(issubclass(error, mtier.MTierError) for error in errors)
    assert issubclass(mtier.MTierError, RuntimeError)


@pytest.mark.parametrize("number", [torch.tensor(1.5), torch.tensor(True), torch.arange(2)])
def test_tensor_that_is_no_whole_number_is_not_a_bank_or_a_size(daemon, number):
    for call in (mtier.memory_allocated, mtier.reserve, mtier.PinnedMemoryPool):
        with pytest.raises(mtier.MTierInvalidArgumentError, match="Give"):
            call(number)


def test_quantized_and_packed_types_are_refused(daemon):
    with pytest.raises(mtier.MTierInvalidArgumentError, match="qint8"):
        mtier.allocate(4, torch.qint8)
    if hasattr(torch, "float4_e2m1fn_x2"):
        with pytest.raises(mtier.MTierInvalidArgumentError, match="not packed"):
            mtier.offload(torch.ones(4), dtype=torch.float4_e2m1fn_x2)


def test_enormous_device_is_refused_and_an_enormous_time_out_is_none(daemon):
    remote = mtier.offload(torch.ones(4))
    with pytest.raises(mtier.MTierInvalidArgumentError, match="not a device"):
        remote.prefetch(device=10**30)
    assert remote.prefetch(non_blocking=True).wait(10**400).sum() == 4
