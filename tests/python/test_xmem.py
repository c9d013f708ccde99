import ctypes

import pytest
import torch

import mtier
import xmem
from tests.harness import MIB, until
from xmem import mtier_sdk


def test_it_has_mtiers_functions_and_errors(daemon):
    assert all(getattr(xmem, name) is getattr(mtier, name) for name in mtier.__all__)
    remote = xmem.offload(torch.ones(3), 0)
    assert isinstance(remote, xmem.XMemTensorMTier)
    assert not hasattr(remote, "data_ptr")


def test_status_is_zero_only_while_the_daemon_answers(connect):
    daemon = connect("kind=host,size=32MiB", "name=b,kind=host,size=16MiB")
    mtier_sdk.init(daemon.socket)
    assert (mtier_sdk.get_status().status, mtier_sdk.get_status().num_banks) == (0, 2)
    assert mtier_sdk.get_bank_status(1).total_memory == 16 * MIB
    daemon.stop()
    assert mtier_sdk.get_status().status != 0
    with pytest.raises(xmem.MTierServiceUnavailableError):
        mtier_sdk.init(daemon.socket)


def test_malloc_gives_usable_memory_that_is_freed_once(daemon):
    address = mtier_sdk.malloc(0, MIB)
    ctypes.memset(address, 7, MIB)
    assert mtier_sdk.get_bank_status(0).available_memory == 255 * MIB
    assert ctypes.string_at(address + MIB - 1, 1) == b"\7"
    mtier_sdk.free(address)
    assert mtier_sdk.get_bank_status(0).available_memory == 256 * MIB
    with pytest.raises(xmem.MTierInvalidArgumentError, match="freed already"):
        mtier_sdk.free(address)


def test_reset_frees_everything_and_old_handles_never_name_new_data(daemon):
    mtier_sdk.malloc(0, MIB)
    old = xmem.offload(torch.zeros(8))
    mtier_sdk.reset_all()
    assert xmem.memory_allocated() == 0
    until(lambda: xmem.banks()[0].leased_bytes == 0)
    new = xmem.offload(torch.ones(8))
    with pytest.raises(xmem.MTierInvalidArgumentError, match="freed"):
        old.prefetch()
    del old
    assert new.prefetch().sum() == 8


def test_reset_does_not_pull_memory_from_under_a_view(daemon):
    view = xmem.offload(torch.ones(8)).as_tensor()
    mtier_sdk.reset_all()
    assert xmem.offload(torch.zeros(8)).remote_addr != view.data_ptr()
    assert view.sum() == 8
