"""A share's file, as docs/disk-format.md describes it, and files that are not that."""

import os
import shutil
import struct
from pathlib import Path

import pytest
import xxhash

from tests.daemon.disks import (
    HANDLES,
    PAGE,
    attach,
    disk,
    fetch,
    file_name,
    names_in,
    publish,
    read,
)
from tests.daemon.test_policy import ALICE, BOB, OPEN, user  # noqa: F401 (a fixture)
from tests.daemon.wire import Code, refused

# Root's public share "golden": one tensor, "ramp", of the int32 numbers from 0 to 1023.
GOLDEN = Path(__file__).with_name("share_v1.golden")
FOOTER = struct.Struct("<QQ8s")
SEGMENT_BYTES = 2 * PAGE


def with_record(data, change):
    """The file with its record changed, and a footer to match."""
    record = change(data[SEGMENT_BYTES : -FOOTER.size])
    footer = FOOTER.pack(len(record), xxhash.xxh3_64_intdigest(record), b"mtiershr")
    return data[:SEGMENT_BYTES] + record + footer


def flipped(data, at):
    changed = bytearray(data)
    changed[at] ^= 1
    return bytes(changed)


@pytest.fixture
def ssd(tmp_path):
    (tmp_path / "ssd").mkdir()
    return tmp_path / "ssd"


@pytest.mark.parametrize("unknown_field", [b"", b"\xf8\x07\x01"])
def test_a_file_of_version_1_opens_whole(start_daemon, connect, ssd, unknown_field):
    data = with_record(GOLDEN.read_bytes(), lambda record: record + unknown_field)
    assert unknown_field or data == GOLDEN.read_bytes()
    (ssd / file_name("golden", uid=0)).write_bytes(data)
    reply, file = attach(connect(start_daemon(disk(ssd))), 1, "0/golden")
    with file:
        segment = read(file, SEGMENT_BYTES).ljust(SEGMENT_BYTES, b"\0")
    ramp = struct.pack("<1024i", *range(1024))
    checksum = struct.pack("<I", xxhash.xxh3_64_intdigest(ramp) & 0xFFFFFFFF)
    assert segment == (ramp + checksum).ljust(SEGMENT_BYTES, b"\0")
    assert (reply.share.uid, reply.share.is_public, reply.share.keep) == (0, True, True)
    assert reply.share.size_bytes == SEGMENT_BYTES
    assert reply.manifest == b"\x08\x01\x12\x13\x0a\x04ramp\x12\x05int32\x18\x04\x22\x02\x80\x08"


HARMS = {
    "empty": (lambda data: b"", "cut short"),
    "one byte short": (lambda data: data[:-1], "cut short"),
    "no record": (lambda data: data[:SEGMENT_BYTES], "cut short"),
    "a page missing": (lambda data: data[PAGE:], "its record says 8192"),
    "flipped record": (lambda data: flipped(data, -30), "record is damaged"),
    "flipped length": (lambda data: flipped(data, -17), "end is damaged"),
    "newer": (lambda data: with_record(data, lambda old: old + b"\x08\x02"), "format version 2"),
    "renamed": (lambda data: GOLDEN.read_bytes(), "another share"),
}


def test_files_that_cannot_be_read_are_named_and_left_alone(start_daemon, connect, ssd):
    daemon = start_daemon(disk(ssd))
    client = connect(daemon)
    for name in [*HARMS, "whole", "planted"]:
        publish(client, name, b"data", SEGMENT_BYTES)
    daemon.stop()
    for name, (harm, _) in HARMS.items():
        path = ssd / file_name(name)
        path.write_bytes(harm(path.read_bytes()))
    os.chown(ssd / file_name("planted"), 61001, 61001)
    before = {path: path.read_bytes() for path in ssd.iterdir()}
    os.mkfifo(ssd / file_name("fifo"))

    daemon.start()
    client = connect(daemon)
    assert list(client.shares()) == ["whole"]
    assert fetch(client, "whole") == b"data"
    reasons = {name: words for name, (_, words) in HARMS.items()}
    for name, words in {**reasons, "planted": "uid 61001", "fifo": "not a plain file"}.items():
        assert file_name(name) in daemon.log()
        with refused(Code.DATA_LOSS, file_name(name), words):
            fetch(client, name)
    with refused(Code.ALREADY_EXISTS, "format version 2"):
        publish(client, "newer", b"data")
    assert {path: path.read_bytes() for path in before} == before


def test_a_damaged_share_can_be_removed_or_replaced(start_daemon, connect, ssd):
    for name in ("removed", "replaced", "moved"):
        (ssd / file_name(name)).write_text("damaged")
    client = connect(start_daemon(disk(ssd), "kind=host,size=8MiB,reserve=0"))
    client.unpublish("removed")
    publish(client, "replaced", b"new", replace=True)
    publish(client, "moved", b"new", replace=True, bank_id=1)
    assert names_in(ssd) == [file_name("replaced")]
    assert fetch(client, "replaced") == b"new"
    client.unpublish("replaced")
    for name in ("removed", "replaced"):
        with refused(Code.NOT_FOUND):
            fetch(client, name)


def test_other_users_are_not_told_of_a_damaged_shares_file(start_daemon, user, ssd):  # noqa: F811
    (ssd / file_name("w", ALICE)).write_text("damaged")
    daemon = start_daemon(disk(ssd), flags=OPEN)
    alice, bob = user(daemon, ALICE), user(daemon, BOB)
    with refused(Code.DATA_LOSS, str(ssd)):
        fetch(alice, "w")
    error = bob.start("Attach", lease_id=1, name=b"%d/w" % ALICE, **HANDLES).exception()
    assert error.code() == Code.DATA_LOSS
    assert str(ssd) not in error.details()
    listings = [each.call("ListShares", name=b"%d/w" % ALICE) for each in (alice, bob)]
    assert [len(listing.damaged) for listing in listings] == [1, 0]


def test_many_damaged_files_make_a_short_log(start_daemon, ssd):
    for number in range(100):
        shutil.copy(GOLDEN, ssd / file_name(str(number)))
    log = start_daemon(disk(ssd)).log()
    assert (log.count(".share"), log.count("84 more")) == (16, 1)
