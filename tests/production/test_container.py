"""A client that shares nothing with the daemon but the socket's directory."""

import os
import signal
import subprocess
import sys

from tests.daemon.disks import disk
from tests.daemon.launchers import unshared
from tests.end_to_end.support import leased
from tests.harness import MIB, PATIENCE, ROOT, until
from tests.production.support import host

PROGRAM = """
import torch, mtier
tensor = torch.arange(1 << 20)
held = [mtier.offload(tensor, bank) for bank in range(2)]
print(flush=True); input()
held.append(mtier.offload(tensor.repeat(4)))
assert all(torch.equal(remote.prefetch()[: 1 << 20], tensor) for remote in held)
"""


def test_it_uses_both_banks_through_a_restart(start_daemon, tmp_path):
    daemon = start_daemon(host("ram"), disk(tmp_path / "ssd"))
    enter = unshared("--map-root-user", "--mount", "--pid", "--net", "--ipc", "--kill-child")
    hide = 'for path in /dev/shm "$0"; do mount -t tmpfs -o size=4k none "$path"; done; exec "$@"'
    with subprocess.Popen(
        [
            *enter,
            "--mount-proc",
            "sh",
            "-ec",
            hide,
            tmp_path / "ssd",
            sys.executable,
            "-c",
            PROGRAM,
        ],
        env={**os.environ, "MTIER_SOCKET": daemon.socket, "PYTHONPATH": ROOT / "python_client"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as client:
        client.stdout.readline()
        before = leased(daemon)
        assert before >= 16 * MIB
        daemon.stop(signal.SIGKILL)
        daemon.start()
        until(lambda: leased(daemon) == before)
        client.communicate(b"\n", timeout=PATIENCE)
    assert client.returncode == 0
    until(lambda: leased(daemon) == 0)
