"""Shares between processes that come and go."""

import os
import re
import signal
from pathlib import Path

import pytest

import mtier
from tests.end_to_end.support import descriptors, leased, listing
from tests.harness import MIB, PATIENCE, until

VERSION = """
    def version(n):
        return {"n": n, "data": pattern(8 * MIB, n)}

    def read():
        state = mtier.attach("s")
        assert torch.equal(state["data"], pattern(8 * MIB, state["n"]))
        return state["n"]
"""


@pytest.fixture
def daemon(start_daemon):
    return start_daemon("name=ram,kind=host,size=128MiB,reserve=0")


@pytest.fixture
def start(daemon, start_worker):
    def start_one():
        worker = start_worker(daemon)
        worker.run(VERSION)
        return worker

    return start_one


def test_share_outlives_its_publisher_and_a_full_bank(start):
    publisher, reader, filler = start(), start(), start()
    publisher.run("mtier.publish('s', version(1))")
    reader.run("state = mtier.attach('s')")
    publisher.kill()
    with pytest.raises(mtier.MTierOutOfMemoryError):
        filler.run("held = []\nwhile True: held += store(1, 4 * MIB)")
    assert reader.run("torch.equal(state['data'], pattern(8 * MIB, 1)) and read() == 1")


def test_publisher_killed_at_each_step_leaves_a_whole_version_and_no_lost_space(daemon, start):
    reader = start()
    reader.run("mtier.publish('s', version(0))")
    before = descriptors(daemon.pid)
    steps = {
        "mtier._transfer.write": 0,
        "mtier._manifest.to_record": 0,
        "mtier._library.native.Block.free": 1,
    }
    for function, expected in steps.items():
        doomed = start()
        doomed.run(f"{function} = lambda *_: os.kill(os.getpid(), 9)")
        doomed.send("mtier.publish('s', version(1), replace=True)")
        assert doomed.join() == -signal.SIGKILL
        assert reader.run("read()") == expected
        until(lambda: leased(daemon) == 8 * MIB)
    until(lambda: descriptors(daemon.pid) <= before)


def test_reader_never_sees_half_a_version_while_publishers_replace_and_die(daemon, start):
    reader = start()
    reader.run("mtier.publish('s', version(0))")
    for turn in range(1, 11):
        doomed = start()
        doomed.run(f"numbers = range({turn * 1000}, {turn * 1000 + 999})")
        doomed.send("for n in numbers: mtier.publish('s', version(n), replace=True)")
        reader.run(f"until(lambda: read() >= {turn * 1000 + turn % 3})")
        doomed.kill()
        doomed.join()
        assert reader.run("read()") >= turn * 1000
    until(lambda: leased(daemon) == 8 * MIB)


def test_of_two_racing_publishers_one_wins(daemon, start):
    racers = [start(), start()]
    # Both have found the name free, and copied their tensors, before either goes on.
    for n, racer in enumerate(racers):
        racer.send(f"""
            to_record = mtier._manifest.to_record

            def meet(manifest):
                mtier._manifest.to_record = to_record
                mtier.publish("ready-{n}", {{}})
                mtier.attach("ready-{1 - n}", timeout={PATIENCE})
                return to_record(manifest)

            mtier._manifest.to_record = meet
            try:
                mtier.publish("s", version({n}))
                won = True
            except mtier.MTierAlreadyExistsError:
                won = False
            won
        """)
    wins = [racer.receive() for racer in racers]
    assert sorted(wins) == [False, True]
    assert racers[0].run("read()") == wins.index(True)
    until(lambda: leased(daemon) < 9 * MIB)


def test_share_that_is_not_kept_ends_with_its_last_holder(daemon, start):
    publisher, reader = start(), start()
    publisher.run("mtier.publish('s', version(1), keep=False)")
    reader.run("state = mtier.attach('s')")
    publisher.kill()
    until(lambda: len(listing(daemon, "clients")) == 1)
    assert reader.run("read()") == 1
    reader.run("del state")
    until(lambda: leased(daemon) == 0)
    assert reader.run("mtier.shares()") == []


def test_readers_have_no_pages_of_their_own(start):
    readers = [start() for _ in range(3)]
    readers[0].run("mtier.publish('s', version(1))")
    for reader in readers:
        address = reader.run(
            "state = mtier.attach('s'); state['data'].sum(); state['data'].data_ptr()"
        )
        maps = Path(f"/proc/{reader.pid}/smaps").read_text()
        view = maps[maps.index(f"{address:x}-") :]
        assert re.search(r"Rss:\s+(\d+)", view)[1] == "8192"
        assert re.search(r"Anonymous:\s+(\d+)", view)[1] == "0"


def test_views_outlive_the_daemon_and_are_readable_after_a_fork(daemon, start):
    reader = start()
    reader.run("mtier.publish('s', version(1)); data = mtier.attach('s')['data']")
    daemon.stop(signal.SIGKILL)
    assert reader.run("""
        child = in_child(lambda: torch.equal(data, pattern(8 * MIB, 1)) and not data.zero_().any())
        succeeds(child) and torch.equal(data, pattern(8 * MIB, 1))
    """)


@pytest.mark.skipif(os.getuid() != 0, reason="needs root, to run as other users")
def test_users_have_their_own_names_and_quotas(start_daemon, start_worker, tmp_path):
    tmp_path.chmod(0o711)
    bank = "kind=host,size=128MiB,user_quota=32MiB"
    daemon = start_daemon(bank, flags=["--socket-mode", "0666"])
    first, second = start_worker(daemon), start_worker(daemon)
    for uid, worker in ((41001, first), (41002, second)):
        # Through a descriptor, since the directories above are closed to other users.
        worker.run(f"""
            directory = os.open({str(tmp_path)!r}, os.O_PATH)
            os.environ["MTIER_SOCKET"] = f"/proc/self/fd/{{directory}}/{Path(daemon.socket).name}"
        """)
        worker.run("mtier.parse_size(1)")  # which loads libmtier, while it may still be read
        worker.run(f"os.setgroups([]); os.setgid({uid}); os.setuid({uid})")
        worker.run(f"mtier.publish('s', {{'uid': {uid}, 'data': pattern(24 * MIB, 0)}})")
    first.run("mtier.publish('open', [1], public=True)")
    assert second.run("mtier.attach('s')['uid'], mtier.attach('41001/open')") == (41002, [1])
    assert sorted(second.run("[share.name for share in mtier.shares()]")) == ["41001/open", "s"]
    for code in ("mtier.attach('41001/s')", "mtier.unpublish('41001/open')"):
        with pytest.raises(mtier.MTierPermissionError):
            second.run(code)
    with pytest.raises(
        mtier.MTierOutOfMemoryError, match=r"(?s)(?=.*41002)(?=.*24\.0 MiB).*32\.0 MiB"
    ):
        second.run("len(store(1, 16 * MIB))")
    assert second.run("mtier.unpublish('s'); whole(store(1, 16 * MIB))")
