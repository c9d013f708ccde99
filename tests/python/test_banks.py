"""Choosing a bank, filling it, and reading its figures."""

import pytest
import torch

import mtier
from tests.harness import KIB, MIB
from tests.python.samples import random, same


def fill(size, bank=None):
    held = []
    try:
        while True:
            held.append(mtier.allocate(size, torch.uint8, bank))
    except mtier.MTierOutOfMemoryError:
        return held


def test_banks_are_listed_and_named_by_number_or_name(connect):
    connect("name=Near,kind=host,size=32MiB,overflow=far", "name=far,kind=host,size=64MiB")
    near, far = mtier.banks()
    assert (near.id, near.name, near.kind, near.overflow) == (0, "Near", "host", 1)
    assert (far.capacity_bytes, far.leased_bytes, far.overflow) == (64 * MIB, 0, None)
    assert mtier.mbank_count() == 2
    assert mtier.is_available()
    chosen = [mtier.offload(torch.ones(1), bank) for bank in (None, 0, "near", 1, "1", " FAR ")]
    assert [remote.bank_id for remote in chosen] == [0, 0, 0, 1, 1, 1]
    assert (mtier.memory_allocated(0), mtier.memory_allocated("far")) == (12, 12)


def test_available_memory_counts_this_processs_cache(daemon):
    assert mtier.memory_available(0) == 256 * MIB
    remote = mtier.offload(random(MIB))
    assert mtier.memory_available("ram") == mtier.memory_available() == 252 * MIB
    remote.free()
    assert mtier.memory_available(0) == 256 * MIB


def test_29_tensors_of_8_mib_and_a_byte_fit_in_256(daemon):
    assert len(fill(8 * MIB + 1)) >= 29


@pytest.mark.parametrize("size", [64 * KIB, 64 * KIB + 1, 1_000_003, 5 * MIB + 1, 16 * MIB])
def test_bank_fills_to_nine_tenths(daemon, size):
    assert len(fill(size)) * size >= 0.9 * 256 * MIB


def test_full_bank_refuses_with_cause_and_remedy_and_loses_nothing(connect):
    connect("name=ram,kind=host,size=16MiB")
    tensor = random(3 * MIB)
    remote = mtier.offload(tensor)
    with pytest.raises(mtier.MTierOutOfMemoryError) as refusal:
        mtier.offload(tensor)
    for words in ('"ram"', "12.0 MiB", "16.0 MiB", "pid", "overflow"):
        assert words in str(refusal.value)
    assert same(remote.prefetch(), tensor)
    # Its cached segment is too small for this, and must make way.
    assert mtier.allocate(16 * MIB, torch.uint8).size == 16 * MIB


def test_batch_that_does_not_fit_holds_nothing_even_while_its_error_lives(connect):
    connect("kind=host,size=16MiB")
    with pytest.raises(mtier.MTierOutOfMemoryError) as refusal:
        mtier.offload_many([random(MIB)] * 5)
    assert refusal.traceback
    assert mtier.memory_allocated() == 0


def test_full_bank_overflows_and_is_used_again_when_it_has_room(connect):
    connect("name=a,kind=host,size=8MiB,overflow=b", "name=b,kind=host,size=64MiB")
    tensors = [random(MIB) for _ in range(5)]
    remotes = [mtier.offload(tensor) for tensor in tensors]
    assert [remote.bank_id for remote in remotes] == [0, 0, 1, 1, 1]
    assert same(remotes[0].prefetch(), tensors[0])
    assert mtier.offload(tensors[0]).bank_id == 0
    assert all(map(same, mtier.prefetch_many(remotes[1:]), tensors[1:]))


def test_reserve_takes_the_leases_that_offloads_would(daemon):
    mtier.reserve("100 MiB", "ram")
    assert mtier.banks()[0].leased_bytes == 100 * MIB
    assert mtier.memory_allocated() == 0
    held = [mtier.offload(random(MIB)) for _ in range(25)]
    held.clear()
    mtier.reserve(100 * MIB)
    assert mtier.memory.stats().system_allocations == 1
    with pytest.raises(mtier.MTierOutOfMemoryError):
        mtier.reserve("1g")


def test_warm_process_needs_no_daemon(connect, monkeypatch):
    monkeypatch.setenv("MTIER_TIMEOUT", "3")
    daemon = connect("kind=host,size=256MiB,reserve=0")
    tensor = random(MIB)
    remote = mtier.offload(tensor)
    assert daemon.stop() == 0
    assert not mtier.is_available()
    assert same(mtier.offload(remote.prefetch()).prefetch(), tensor)
    with pytest.raises(mtier.MTierServiceUnavailableError):
        mtier.offload(random(16 * MIB))


def test_connecting_again_to_the_same_daemon_keeps_figures_and_limits(daemon):
    remote = mtier.offload(torch.ones(9))
    mtier.memory.set_memory_limit(100)
    mtier.connect(daemon.socket)
    assert (mtier.memory_allocated(), mtier.memory.stats().memory_limit) == (remote.size, 100)


def test_remote_tensor_stays_with_its_own_daemon(connect):
    connect("kind=host,size=32MiB")
    old = mtier.offload(torch.zeros(9))
    connect("kind=host,size=32MiB")
    new = mtier.offload(torch.ones(9))
    assert mtier.memory_allocated() == 36
    assert [tensor.sum() for tensor in mtier.prefetch_many([old, new])] == [0, 9]
