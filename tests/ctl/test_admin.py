"""trim, resize and reload, as real clients see them."""

import re

import pytest

from tests.ctl.findings import doctor, found
from tests.ctl.support import as_user, free, holder, leased, listing, names, output, refusal
from tests.harness import MIB

BANK = '[[bank]]\nname = "{}"\nkind = "host"\nsize = "{}"\nreserve = 0\n'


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


@pytest.fixture
def config(tmp_path):
    path = tmp_path / "mtierd.toml"
    path.write_text(BANK.format("old", "64MiB"))
    return path


@pytest.fixture
def configured(start_daemon, config, monkeypatch):
    started = start_daemon(flags=["--config", config])
    monkeypatch.setenv("MTIER_SOCKET", started.socket)
    return started


def test_reload_applies_the_file_or_names_its_mistake(configured, config):
    config.write_text(BANK.format("old", "32MiB"))
    assert "admin_group" in refusal("reload", prefix=as_user(41001))
    assert output("reload") == "Reloaded the configuration.\n"
    config.write_text(BANK.format("old", "lots"))
    assert f"{config}:4" in refusal("reload")
    assert capacity(configured) == 32 * MIB


def test_a_retired_bank_shows_what_it_still_holds(configured, config):
    with holder(configured, 32 * MIB, "train"):
        config.write_text(BANK.format("new", "16MiB"))
        output("reload")
        assert re.search(r"old +host +retired +- +32.0 MiB +0 B\n", output("status"))
        assert re.search(r"old +host +retired +32.0 MiB", output("top", "--interval=0.05"))
        assert "no longer configured" in output("banks")
        assert found(doctor(configured)["bank"], "note", '"old" is retired', "32.0 MiB")
        assert "old" not in output("bench", "--size=4KiB")
