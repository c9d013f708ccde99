"""Publishers that race, die, or give up their lease in the middle."""

import signal
import subprocess
import sys

import pytest

from tests.daemon.wire import Code, open_descriptors
from tests.harness import MIB, ROOT, until

PUBLISHER = """
import os, signal, sys
from tests.daemon.wire import Client

def step(name):
    if name == sys.argv[2]:
        os.kill(os.getpid(), signal.SIGKILL)

client = Client(sys.argv[1])
step("connected")
with client.map(1, 2 << 20) as data:
    step("leased")
    data[:2] = b"ne"
    step("half written")
    data[2:4] = b"w!"
step("unmapped")
call = client.start("Publish", lease_id=1, name=b"w", replace=True)
step("asked")
call.result()
step("published")
"""


@pytest.mark.parametrize(
    "step", ["connected", "leased", "half written", "unmapped", "asked", "published"]
)
def test_a_killed_publisher_leaves_the_old_version_or_the_new(daemon, connect, step):
    reader = connect(daemon)
    reader.bank()
    descriptors = open_descriptors(daemon)
    reader.publish("w", b"old!", MIB)
    command = [sys.executable, "-c", PUBLISHER, daemon.socket, step]
    assert subprocess.run(command, cwd=ROOT, check=False).returncode == -signal.SIGKILL
    until(lambda: reader.call("GetStatus").client_count == 1)
    seen = reader.read(1, "w")
    assert seen in {"asked": [b"old!", b"new!"], "published": [b"new!"]}.get(step, [b"old!"])
    reader.await_leased(MIB if seen == b"old!" else 2 * MIB)
    reader.release(1)
    reader.unpublish("w")
    reader.await_leased(0)
    until(lambda: open_descriptors(daemon) <= descriptors, "descriptors to close")


def test_of_racing_publishers_one_wins_and_the_rest_keep_their_leases(daemon, connect):
    racers = [connect(daemon) for _ in range(6)]
    for _ in range(20):
        for number, racer in enumerate(racers):
            racer.fill(1, bytes([number]), MIB)
        calls = [racer.start("Publish", lease_id=1, name=b"w") for racer in racers]
        errors = [call.exception() for call in calls]
        assert [error.code() for error in errors if error] == [Code.ALREADY_EXISTS] * 5
        winner = racers[errors.index(None)]
        assert winner.read(2, "w", 1) == bytes([errors.index(None)])
        winner.release(2)
        winner.unpublish("w")
        winner.await_leased(5 * MIB)


def test_a_lease_released_while_it_is_published_is_a_share_or_is_gone(daemon, connect):
    client = connect(daemon)
    for _ in range(100):
        client.fill(1, b"data", MIB)
        call = client.start("Publish", lease_id=1, name=b"w")
        client.release(1)
        if call.exception() is None:
            assert client.read(2, "w") == b"data"
            client.release(2)
            client.unpublish("w")
        assert not client.shares()
        client.await_leased(0)


def test_a_publish_of_an_id_that_was_leased_again_is_no_repeat(daemon, connect):
    client = connect(daemon)
    client.fill(1, b"data")
    client.call("Publish", lease_id=1, name=b"w")
    client.lease(1, MIB)
    client.release(1)
    assert (
        client.start("Publish", lease_id=1, name=b"w").exception().code() == Code.INVALID_ARGUMENT
    )


def test_a_publish_may_be_repeated(daemon, connect):
    client, other = connect(daemon), connect(daemon)
    client.fill(1, b"data")
    first, again = (client.call("Publish", lease_id=1, name=b"w") for _ in range(2))
    assert first == again
    assert other.start("Publish", lease_id=1, name=b"w").exception().code() == Code.INVALID_ARGUMENT
