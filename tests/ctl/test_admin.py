"""trim and resize, as real clients see them."""

import pytest

from tests.ctl.support import as_user, free, holder, leased, listing, names, output, refusal
from tests.harness import MIB


def capacity(daemon):
    return listing(daemon, "banks")[0]["capacity_bytes"]


@pytest.mark.parametrize("bank", [[], ["ram"], ["0"]])
def test_trim_takes_cached_segments_and_leaves_live_ones(daemon, bank):
    with holder(daemon, 32 * MIB, "idle") as idle, holder(daemon, 64 * MIB, "busy"):
        free(idle)
        assert "Freed 0 B" in output("trim", "spare")
        assert leased(daemon) == 96 * MIB
        assert "Freed 32.0 MiB" in output("trim", *bank)
        held = {client["job"]: client["leased_bytes"] for client in listing(daemon, "clients")}
    assert held == {"idle": 0, "busy": 64 * MIB}


def test_a_grown_bank_grants_what_it_refused(daemon, make_file):
    push = ["push", make_file(33 * MIB), "blob", "--bank", "spare"]
    refusal(*push)
    assert "from 32.0 MiB to 64.0 MiB" in output("resize", "spare", "64 MiB")
    output(*push)
    assert names(daemon) == ["blob"]


def test_a_bank_shrunk_below_its_leases_keeps_them_and_grants_no_more(daemon, make_file):
    with holder(daemon, 32 * MIB, "train"):
        assert "32.0 MiB are leased" in output("resize", "0", "16MiB")
        assert (capacity(daemon), leased(daemon)) == (16 * MIB, 32 * MIB)
        assert '"ram"' in refusal("push", make_file(1), "blob")
    output("push", make_file(1), "blob")
    assert names(daemon) == ["blob"]


def test_a_bad_bank_or_size_is_named_and_changes_nothing(daemon):
    assert '"nothing"' in refusal("trim", "nothing")
    assert '"nothing"' in refusal("resize", "nothing", "1GiB")
    assert '"lots"' in refusal("resize", "ram", "lots")
    assert capacity(daemon) == 128 * MIB


def test_only_an_administrator_trims_or_resizes(daemon):
    user = as_user(41001)
    with holder(daemon, 32 * MIB, "idle") as idle:
        free(idle)
        assert "admin_group" in refusal("trim", prefix=user)
        assert "admin_group" in refusal("resize", "ram", "64MiB", prefix=user)
        assert (capacity(daemon), leased(daemon)) == (128 * MIB, 32 * MIB)
