"""Tensors in a disk bank: overflow, parts, and what damage does."""

import contextlib
import math
import os
import resource
from pathlib import Path

import pytest
import torch

import mtier
from mtier._library import native
from mtier._source import Source
from tests.harness import MIB
from tests.python.samples import random, same
from xmem import mtier_sdk

SMALL_RAM = "name=ram,kind=host,size=16MiB,reserve=0,overflow=ssd"


@pytest.fixture(autouse=True)
def tiers(connect, disk):
    return connect(SMALL_RAM, disk)


@contextlib.contextmanager
def segment_with(tensor):
    """The unnamed file that holds the tensor's bytes, and where in it they begin."""
    wanted = tensor.numpy().tobytes()[:64]
    for link in Path("/proc/self/fd").iterdir():
        if link.is_file() and "/ssd/" in os.readlink(link):
            with link.open("r+b", buffering=0) as file:
                if (at := file.readall().find(wanted)) >= 0:
                    yield file, at
                    os.fsync(file.fileno())
                    return
    raise AssertionError("no file holds the tensor")


def flip(tensor, offset=0):
    """Returns a function that flips it back."""
    with segment_with(tensor) as (file, at):
        path = f"/proc/self/fd/{os.dup(file.fileno())}"

    def toggle():
        with open(path, "r+b", buffering=0) as file:
            (byte,) = os.pread(file.fileno(), 1, at + offset)
            os.pwrite(file.fileno(), bytes([byte ^ 1]), at + offset)
            os.fsync(file.fileno())

    toggle()
    return toggle


@contextlib.contextmanager
def failing_writes():
    """Each write to a file fails, as on a drive that has filled."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def damaged(match="damaged"):
    return pytest.raises(mtier.MTierDataLossError, match=match)


def bytes_of(size):
    return random(size, dtype=torch.uint8)


@pytest.mark.parametrize("batch", [False, True])
def test_full_ram_flows_on_to_disk_and_takes_tensors_again_once_it_has_room(batch):
    tensors = [bytes_of(6 * MIB) for _ in range(5)]
    remotes = mtier.offload_many(tensors) if batch else list(map(mtier.offload, tensors))
    assert [remote.bank_id for remote in remotes] == [0, 0, 1, 1, 1]
    assert [remote.remote_addr is None for remote in remotes] == [False, False, True, True, True]
    assert all(map(same, mtier.prefetch_many(remotes), tensors))
    assert mtier.offload(tensors[0]).bank_id == 0


def test_what_needs_an_address_never_overflows_to_disk():
    on_disk = mtier.offload(bytes_of(20 * MIB))
    with pytest.raises(mtier.MTierInvalidArgumentError, match="no address"):
        on_disk.as_tensor()
    on_disk.free()
    for ask in (
        lambda size: mtier.allocate(size, torch.uint8),
        lambda size: mtier_sdk.malloc(0, size),
        mtier.PinnedMemoryPool(64 * MIB).acquire,
    ):
        with pytest.raises(mtier.MTierOutOfMemoryError):
            ask(20 * MIB)
    with pytest.raises(mtier.MTierUnsupportedError, match="no addresses"):
        mtier_sdk.malloc("ssd", 1)


def test_rows_of_an_allocation_are_written_and_read_in_any_order():
    table = random(50, 333)
    remote = mtier.allocate(table.shape, bank_id="ssd")
    for row in torch.randperm(50).tolist():
        remote[row].copy_from(table[row], non_blocking=True)
    remote.wait()
    assert same(remote[7:31:3].prefetch(), table[7:31:3])
    assert same(remote.prefetch(), table)


def test_four_times_the_staging_then_five_hundred_small_at_once():
    tensors = [bytes_of(128 * MIB), *(bytes_of(1 + 37 * i) for i in range(500))]
    remotes = [mtier.offload(tensor, "ssd", non_blocking=True) for tensor in tensors]
    coming = [remote.prefetch(non_blocking=True) for remote in remotes]
    assert all(torch.equal(remote.wait(), tensor) for remote, tensor in zip(coming, tensors))


@pytest.mark.parametrize("size", [64, 4095, 4097, 9 * MIB + 1])
def test_a_flipped_byte_is_an_error_for_that_tensor_alone(size):
    tensors = [bytes_of(size) for _ in range(3)]
    before, victim, after = mtier.offload_many(tensors, "ssd")
    mend = flip(tensors[1], size - 1)
    with damaged():
        victim.prefetch()
    with damaged():
        victim.prefetch(non_blocking=True).wait()
    with damaged():
        mtier.prefetch_many([before, victim, after])
    assert all(map(same, mtier.prefetch_many([before, after]), tensors[::2]))
    mend()
    assert same(victim.prefetch(), tensors[1])


def test_a_truncated_file_loses_only_what_was_cut_off():
    tensors = [bytes_of(4097) | 1 for _ in range(2)]
    kept, cut = mtier.offload_many(tensors, "ssd")
    with segment_with(tensors[1]) as (file, at):
        file.truncate(at + 4096)
    with damaged():
        cut.prefetch()
    assert same(kept.prefetch(), tensors[0])
    assert same(cut.copy_from(tensors[1]).prefetch(), tensors[1])


def test_a_failed_read_is_told_though_later_copies_succeed():
    tensor = random(4, 4096)
    remote = mtier.offload(tensor, "ssd")
    flip(tensor)
    target = torch.zeros_like(tensor)
    for row in range(4):
        remote[row].prefetch(target[row], non_blocking=True)
    with damaged():
        remote.wait()
    assert remote.wait() is None
    remote.prefetch(target, reuse=True, non_blocking=True)
    remote.copy_from(tensor, non_blocking=True)
    with damaged():
        remote.wait()
    assert same(remote.prefetch(reuse=True), tensor)
    assert remote.is_ready()


@pytest.mark.parametrize("non_blocking", [False, True])
def test_a_failed_batch_leaves_its_healthy_tensors_usable(non_blocking):
    tensor = bytes_of(4096)
    healthy, victim = mtier.offload(tensor), mtier.offload(tensor, "ssd")
    flip(tensor)
    with damaged():
        mtier.prefetch_many([healthy, victim], non_blocking=non_blocking)[0].wait()
    assert same(healthy.as_tensor(), tensor)
    assert same(healthy.prefetch(reuse=True), tensor)
    assert healthy.is_ready()


def test_a_drive_that_refuses_writes_is_one_error_and_then_works():
    tensor = bytes_of(MIB)
    with failing_writes(), pytest.raises(mtier.MTierOutOfMemoryError, match="ulimit -f") as held:
        mtier.offload(tensor, "ssd")
    assert held.traceback
    assert mtier.memory_allocated() == 0
    assert same(mtier.offload(tensor, "ssd").prefetch(), tensor)


def test_each_tensor_of_a_batch_that_failed_to_be_written_is_given_back():
    small, large = bytes_of(100), bytes_of(20 * MIB)
    mtier.reserve(large.numel(), "ssd")
    with failing_writes():
        in_ram, on_disk = mtier.offload_many([small, large], non_blocking=True)
        in_ram.prefetch(before := torch.zeros_like(small), reuse=True, non_blocking=True)
        assert same(in_ram.as_tensor(), small)
        in_ram.copy_from(~small, non_blocking=True).wait()
    assert same(before, small)
    assert same(in_ram.prefetch(), ~small)
    assert same(on_disk.prefetch(), large)


def test_a_write_that_fails_just_as_its_prefetch_starts_is_given_back(monkeypatch):
    tensor, start = bytes_of(MIB), native.start

    def start_after_the_failure(*arguments):
        remote._block.last.settle(math.inf)
        return start(*arguments)

    with failing_writes():
        remote = mtier.offload(tensor, "ssd", non_blocking=True)
        monkeypatch.setattr(Source, "is_over", lambda _: False)
        monkeypatch.setattr(native, "start", start_after_the_failure)
        assert same(remote.prefetch(non_blocking=True).wait(), tensor)


def test_a_failed_write_to_a_part_is_an_error_until_the_whole_is_written():
    tensor = random(4, 4096)
    remote = mtier.offload(tensor, "ssd")
    with failing_writes(), pytest.raises(mtier.MTierOutOfMemoryError):
        remote[1].copy_from(tensor[0], non_blocking=True).wait()
    with damaged("half written"):
        remote.prefetch()
    assert same(remote.copy_from(tensor).prefetch(), tensor)
