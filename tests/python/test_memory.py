"""mtier.memory: figures, the cache and limits."""

import dataclasses
import os

import pytest
import torch

import mtier
from mtier import memory
from tests.harness import MIB, until


def take(size, bank=None):
    return mtier.allocate(size, torch.uint8, bank)


@pytest.fixture
def two_banks(connect):
    connect("name=a,kind=host,size=256MiB,reserve=0", "name=b,kind=host,size=256MiB,reserve=0")


def test_with_no_daemon_every_figure_is_zero_but_physical_memory():
    assert set(dataclasses.astuple(memory.stats())) == {0}
    assert memory.active_memory() == memory.peak_memory(0) == memory.cache_memory("ram") == 0
    memory.clear_cache()
    memory.reset_peak_memory()
    assert memory.physical_memory() == os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with pytest.raises(mtier.MTierServiceUnavailableError):
        memory.set_memory_limit(1)


def test_peak_of_all_banks_is_of_their_sum_and_resets_to_the_active_figure(two_banks):
    take(500, "a")
    kept = take(100, "a")
    take(450, "b")
    assert [memory.active_memory(bank) for bank in (None, "a", 1)] == [100, 100, 0]
    assert [memory.peak_memory(bank) for bank in (None, "a", 1)] == [550, 500, 450]
    memory.reset_peak_memory("b")
    assert [memory.peak_memory(bank) for bank in (None, "a", 1)] == [550, 500, 0]
    memory.reset_peak_memory()
    mtier.reserve(32 * MIB)
    assert memory.peak_memory() == memory.peak_memory("a") == kept.size
    with pytest.raises(mtier.MTierNotFoundError):
        memory.stats("c")


def test_cache_is_the_empty_segments_and_clearing_spares_live_ones(two_banks):
    kept = mtier.offload(torch.ones(8), "a")
    assert memory.cache_memory() == 0
    take(32 * MIB, "a")
    take(20 * MIB, "b")
    assert [memory.cache_memory(bank) for bank in ("a", "b", None)] == [
        32 * MIB,
        20 * MIB,
        52 * MIB,
    ]
    memory.clear_cache("a")
    assert memory.cache_memory() == 20 * MIB
    memory.clear_cache()
    stats = memory.stats()
    assert (stats.cache_memory, stats.system_allocations) == (0, 3)
    until(lambda: sum(bank.leased_bytes for bank in mtier.banks()) == stats.leased_memory)
    assert kept.prefetch().all()


def test_memory_limit_refuses_what_would_pass_it_and_takes_nothing_away(two_banks):
    kept = mtier.offload(torch.ones(MIB), "a")
    assert memory.set_memory_limit("6MiB") == memory.NO_LIMIT
    held = take(2 * MIB, "b")
    with pytest.raises(mtier.MTierOutOfMemoryError, match=r"6\.0 MiB in all banks.*limit is 6\.0"):
        take(1, "b")
    assert memory.set_memory_limit(memory.NO_LIMIT) == 6 * MIB
    memory.set_memory_limit(0, "a")
    with pytest.raises(mtier.MTierOutOfMemoryError, match='bank "a"'):
        take(64 * MIB, "a")
    assert take(64 * MIB, "b").bank_id == held.bank_id
    assert (memory.stats("a").memory_limit, memory.stats("a").system_allocations) == (0, 1)
    assert kept.prefetch().all()


def test_cache_limit_applies_at_once_and_at_each_free(two_banks):
    held = [take(size * MIB, "a") for size in (20, 24, 28)]
    held.clear()
    assert memory.set_cache_limit(50 * MIB, "a") == memory.NO_LIMIT
    assert memory.cache_memory() == 44 * MIB
    take(64 * MIB, "a")
    take(64 * MIB, "b")
    assert (memory.cache_memory("a"), memory.cache_memory("b")) == (44 * MIB, 64 * MIB)


def test_cache_limit_of_zero_gives_everything_back_unasked(daemon):
    memory.set_cache_limit(0)
    take(MIB)
    assert memory.stats().leased_memory == 0
    mtier.offload(torch.ones(16 * MIB), non_blocking=True).free()
    until(lambda: mtier.banks()[0].leased_bytes == 0)


def test_chained_offloads_after_clearing_take_few_leases(daemon):
    tensor = torch.ones(MIB // 16)
    mtier.offload(tensor)
    memory.clear_cache()
    before = memory.stats().system_allocations
    for _ in range(300):
        mtier.offload(tensor, non_blocking=True).free()
    assert memory.stats().system_allocations - before < 10


def test_wired_limit_above_the_recommended_working_set_is_refused(daemon):
    recommended = memory.set_wired_limit("1MiB")
    assert 0 < recommended < memory.physical_memory()
    with pytest.raises(mtier.MTierInvalidArgumentError, match="recommended working set"):
        memory.set_wired_limit(recommended + 1)
    assert memory.set_wired_limit(recommended) == MIB


@pytest.mark.parametrize("limit", [-1, 1.5, True, None, "lots"])
def test_limit_that_is_no_size_is_refused(daemon, limit):
    for set_limit in (memory.set_memory_limit, memory.set_cache_limit, memory.set_wired_limit):
        with pytest.raises(mtier.MTierInvalidArgumentError):
            set_limit(limit)


@pytest.mark.gpu
def test_device_info_names_the_gpu(gpu):
    info = memory.device_info()
    assert info.uuid.startswith("GPU-")
    assert info.uuid in mtier.banks()[1].detail
    assert info.name in mtier.banks()[1].detail
    assert info.memory > 256 * MIB
    assert info.recommended_working_set == memory.stats().wired_limit


@pytest.mark.gpu
def test_wired_limit_bounds_pinned_bytes_and_copies_go_on(gpu):
    memory.set_wired_limit(20 * MIB)
    host = torch.randn(4 * MIB)
    tensor = gpu.put(host)
    remotes = [mtier.offload(tensor, "ram", non_blocking=True) for _ in range(3)]
    assert memory.stats().wired_memory == memory.stats("ram").wired_memory == 16 * MIB
    assert all(torch.equal(back.cpu(), host) for back in mtier.prefetch_many(remotes))
    memory.set_wired_limit(0, "ram")
    assert memory.stats().wired_memory == 0
