"""Round trips of tensors that Hypothesis makes up. It is seeded, so every run tries the same."""

import pytest
import torch

pytest.importorskip("hypothesis")  # which a GPU machine need not have
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import mtier
from mtier import _layout
from tests.harness import on_fake_driver
from tests.python import gpus
from tests.python.samples import DTYPES, bits, random, same

BANKS = st.sampled_from(["ram", "hbm", "ssd", "dpu", "tiny"])
# One daemon serves all of a test's examples, so that they also meet each other's leftovers.
seeded = settings(
    max_examples=300,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)


@pytest.fixture(autouse=True)
def _banks(connect, agent, disk):
    connect(
        "name=ram,kind=host,size=256MiB,reserve=0",
        "name=hbm,kind=gpu,size=256MiB",
        "name=tiny,kind=host,size=64KiB,reserve=0,overflow=ssd",
        disk,
        agent.bank_spec(),
        env=on_fake_driver() if gpus.FAKE else {},
    )


@st.composite
def shapes(draw):
    """Small ones, and some that cross pages and chunks by a little."""
    shape = draw(st.lists(st.integers(0, 5), max_size=4))
    if shape and draw(st.booleans()):
        long = draw(st.sampled_from([256, 1024, 4096, 65536])) + draw(st.integers(-1, 1))
        shape = [min(size, 3) for size in shape[:3]]
        shape[draw(st.integers(0, len(shape) - 1))] = long
    return shape


@st.composite
def tensors(draw, dtypes=st.sampled_from(DTYPES), shape=None, overlapping=True):  # noqa: B008
    """In any order of dimensions, with gaps, an offset, and perhaps elements that are one."""
    shape = draw(shapes()) if shape is None else shape
    strides, step = [0] * len(shape), draw(st.sampled_from([1, 1, 1, 2]))
    for dimension in draw(st.permutations(range(len(shape)))):
        shared = overlapping and draw(st.integers(0, 9)) == 0
        strides[dimension] = draw(st.integers(0, step)) if shared else step
        step = step * max(shape[dimension], 1) + draw(st.sampled_from([0, 0, 0, 1]))
    offset = draw(st.integers(0, 3))
    torch.manual_seed(draw(st.integers(0, 9)))
    return random(offset + step, dtype=draw(dtypes)).as_strided(shape, strides, offset)


@seeded
@given(tensors(), BANKS, st.booleans(), st.booleans())
def test_any_tensor_comes_back_bit_for_bit(tensor, bank, later_out, later_back):
    before = bits(tensor).clone()
    remote = mtier.offload(tensor, bank, non_blocking=later_out)
    back = remote.prefetch(non_blocking=True).wait() if later_back else remote.prefetch()
    assert same(back, tensor)
    assert torch.equal(bits(tensor), before)
    assert back.untyped_storage().nbytes() == tensor.numel() * _layout.item_size(tensor.dtype)
    if 0 not in tensor.stride() and tensor.numel() > 0:
        long = [at for at, size in enumerate(tensor.shape) if size > 1]
        assert all(
            back.stride(a) < back.stride(b)
            for a in long
            for b in long
            if tensor.stride(a) < tensor.stride(b)
        )


@seeded
@given(tensors(), BANKS, st.data())
def test_a_destination_of_any_layout_is_filled_and_its_gaps_are_not(tensor, bank, data):
    target = data.draw(tensors(st.just(tensor.dtype), tensor.shape, overlapping=False))
    expected = bits(target._base).clone().view(tensor.dtype).view(-1)
    bits(expected.as_strided(target.shape, target.stride(), target.storage_offset())).copy_(
        bits(tensor)
    )
    assert mtier.offload(tensor, bank).prefetch(target) is target
    assert same(target._base, expected)


@seeded
@given(st.lists(tensors(), max_size=6), BANKS, st.booleans())
def test_a_batch_is_its_tensors(batch, bank, later):
    back = mtier.prefetch_many(mtier.offload_many(batch, bank, non_blocking=later))
    assert len(back) == len(batch)
    assert all(map(same, back, batch))


@seeded
@given(shapes().filter(len), st.sampled_from(DTYPES), BANKS, st.data())
def test_writing_a_part_changes_that_part_alone(shape, dtype, bank, data):
    whole = random(*shape, dtype=dtype)
    start, stop = sorted(data.draw(st.tuples(*[st.integers(0, shape[0])] * 2)))
    part = data.draw(tensors(st.just(dtype), [stop - start, *shape[1:]]))
    remote = mtier.offload(whole, bank)
    remote[start:stop].copy_from(part)
    bits(whole)[start:stop] = bits(part)
    assert same(remote[start:stop].prefetch(), part)
    assert same(remote.prefetch(), whole)


@seeded
@given(
    tensors(st.sampled_from([torch.float32, torch.float64])),
    st.sampled_from([torch.float16, torch.bfloat16]),
    BANKS,
)
def test_a_cast_is_pytorchs(tensor, stored, bank):
    back = mtier.offload(tensor, bank, dtype=stored).prefetch()
    expected = tensor.to(stored).to(tensor.dtype)
    assert torch.equal(back.isnan(), expected.isnan())
    assert same(back.nan_to_num(0), expected.nan_to_num(0))


STATES = st.recursive(
    tensors() | st.none() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary(),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
        | st.dictionaries(st.text(max_size=3) | st.integers(), inner, max_size=3)
    ),
    max_leaves=6,
)


def alike(one, other):
    if isinstance(one, torch.Tensor):
        return same(one, other)
    if isinstance(one, dict):
        return list(one) == list(other) and all(alike(one[key], other[key]) for key in one)
    if isinstance(one, (list, tuple)):
        return type(one) is type(other) and len(one) == len(other) and all(map(alike, one, other))
    return type(one) is type(other) and one == other


@seeded
@given(STATES, BANKS)
def test_any_state_is_attached_as_it_was_published(state, bank):
    mtier.publish("state", {"it": state}, bank, replace=True)
    assert alike(state, mtier.attach("state", device="cpu")["it"])
