"""What Prometheus is shown."""

import contextlib
import re
import socket
import subprocess
import urllib.error
import urllib.request
from pathlib import Path

import pytest

import mtier
from tests.daemon.launchers import seeing
from tests.daemon.wire import assert_fails, run_mtierd
from tests.harness import MIB, PATIENCE, ROOT, run_python, until
from tests.production.support import host

FLAGS = ["--metrics", "127.0.0.1:0"]
PROMTOOL = ROOT / ".venv/bin/promtool"
HOSTILE = 'a"b\\c\n\x1b[31m} 1'


def url(daemon):
    return re.findall(r"http://\S+", daemon.log())[-1]


def fetch(address):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(address, timeout=PATIENCE) as reply:
        return reply.read().decode()


def scrape(daemon):
    lines = [line.rsplit(" ", 1) for line in fetch(url(daemon)).splitlines() if line[0] != "#"]
    return {series.removeprefix("mtier_"): float(value) for series, value in lines}


def listening(pid):
    own = {path.readlink().name for path in Path(f"/proc/{pid}/fd").iterdir()}
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
    return [row[1] for row in rows if f"socket:[{row[9]}]" in own]


def test_they_are_off_unless_configured(start_daemon, tmp_path):
    assert listening(start_daemon(host("ram")).pid) == []
    (tmp_path / "m.toml").write_text('[Metrics]\nListen = " 127.0.0.1:0 "\n')
    daemon = start_daemon(host("ram"), flags=["--config", tmp_path / "m.toml"])
    assert len(listening(daemon.pid)) == 1
    assert scrape(daemon)['bank_capacity_bytes{bank="ram"}'] == 256 * MIB


def test_they_follow_what_a_job_does(start_daemon, start_worker):
    daemon = start_daemon(
        host("ram", "16MiB", ",overflow=more"), host("more", "16MiB"), flags=FLAGS
    )
    worker = start_worker(daemon, MTIER_JOB="job")
    worker.run("held = store(2, 16 * MIB); whole(held[:1])")
    with pytest.raises(mtier.MTierOutOfMemoryError):
        worker.run("len(store(1, MIB))")
    seen = scrape(daemon)
    uid = worker.run("os.geteuid()")
    expected = {
        "clients": 1,
        'bank_leased_bytes{bank="ram"}': 16 * MIB,
        f'user_leased_bytes{{bank="more",uid="{uid}"}}': 16 * MIB,
        f'job_leased_bytes{{bank="ram",mtier_job="job",uid="{uid}"}}': 16 * MIB,
        'leases{bank="ram"}': 1,
        'grants_total{bank="more"}': 1,
        'overflows_total{bank="ram"}': 1,
        'refusals_total{bank="ram"}': 1,
        'reclaims_total{bank="more"}': 1,
        'moved_bytes_total{bank="ram",direction="write"}': 16 * MIB,
        'moved_bytes_total{bank="ram",direction="read"}': 16 * MIB,
        'moved_bytes_total{bank="more",direction="read"}': 0,
        'rpc_duration_seconds_count{method="Lease"}': 3,
    }
    assert {name: seen.get(name) for name in expected} == expected


def test_what_a_short_job_moved_is_counted(start_daemon):
    daemon = start_daemon(host("ram"), flags=FLAGS)
    ran = run_python(
        "import torch, mtier; held = mtier.offload(torch.ones(256))", MTIER_SOCKET=daemon.socket
    )
    assert ran.returncode == 0
    until(lambda: scrape(daemon)['moved_bytes_total{bank="ram",direction="write"}'] == 1024)


def test_promtool_accepts_them_with_hostile_names(start_daemon, connect):
    daemon = start_daemon(host('r"a\\m'), flags=FLAGS)
    client = connect(daemon, job=HOSTILE.encode() + b"\xff")
    client.lease(1, MIB)
    with contextlib.suppress(Exception):
        client.channel.unary_unary("/mtier.v1.Tier/MadeUp")(b"", timeout=PATIENCE)
    text = fetch(url(daemon))
    assert "mtier_job=" in text
    assert "\x1b" not in text
    assert "MadeUp" not in text
    command = [PROMTOOL, "check", "metrics"]
    checked = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
    assert (checked.returncode, checked.stdout + checked.stderr) == (0, "")


def test_nothing_else_is_served_and_silent_callers_hold_up_no_lease(start_daemon, connect, cleanup):
    daemon = start_daemon(host("ram"), flags=FLAGS)
    with pytest.raises(urllib.error.HTTPError, match="404"):
        fetch(url(daemon).replace("/metrics", "/etc/passwd"))
    port = int(re.search(r":(\d+)/", url(daemon))[1])
    for _ in range(8):
        cleanup.enter_context(socket.create_connection(("127.0.0.1", port)))
    assert connect(daemon).lease(1, MIB).size_bytes == MIB


def test_a_bad_or_taken_address_is_refused(tmp_path):
    assert_fails(run_mtierd("--check", "--metrics", "a b"), "--metrics", "not an address")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        result = run_mtierd("--socket", tmp_path / "s", "--bank", host("r"), "--metrics", address)
        assert run_mtierd("--check", "--metrics", address).returncode == 0
    assert_fails(result, address, "in use")


@pytest.mark.parametrize(("address", "words"), [("[::1]", "IPv4"), ("192.0.2.1", "cannot listen")])
def test_check_refuses_an_address_that_the_start_would(address, words):
    assert_fails(run_mtierd("--check", "--metrics", address), "--metrics", words)


def test_a_name_with_an_ipv6_address_too_is_served_over_ipv4(start_daemon, tmp_path):
    (tmp_path / "hosts").write_text("::1 localhost\n127.0.0.1 localhost\n")
    prefix = seeing(tmp_path / "hosts", "/etc/hosts")
    daemon = start_daemon(host("ram"), flags=["--metrics", "localhost:0"], prefix=prefix)
    assert "mtier_" in fetch(url(daemon))
