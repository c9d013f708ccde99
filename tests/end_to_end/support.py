import json
import os
import subprocess

from tests.harness import MTIERCTL, PATIENCE


def listing(daemon, verb):
    command = [MTIERCTL, verb, "--json", "--socket", daemon.socket]
    return json.loads(subprocess.check_output(command, timeout=PATIENCE))


def leased(daemon):
    return sum(bank["leased_bytes"] for bank in listing(daemon, "banks"))


def descriptors(pid):
    return len(os.listdir(f"/proc/{pid}/fd"))


def threads(pid):
    return len(os.listdir(f"/proc/{pid}/task"))
