"""Shares from Publish to their end, for one user."""

import ctypes
import fcntl
import mmap
import os

import pytest

from tests.daemon.wire import CUDA_FD, SCRATCH, Code, message, open_descriptors, refused
from tests.harness import KIB, MIB, until


def test_a_share_outlives_its_publisher_and_is_one_copy(daemon, connect):
    publisher, a, b = connect(daemon), connect(daemon), connect(daemon)
    assert {"shares", "admin"} <= set(a.welcome.capabilities)
    share = publisher.publish("llama", b"mine", MIB, manifest=b"\x00\xff", version_id=7)
    assert share == message(
        "Share",
        name="llama",
        uid=os.geteuid(),
        bank="ram",
        size_bytes=MIB,
        keep=True,
        version_id=7,
        version=share.version,
    )
    publisher.release(SCRATCH)
    assert not any(client.holdings for client in a.call("ListClients").clients)
    publisher.close()
    until(lambda: a.call("GetStatus").client_count == 2)

    reply = a.attach(1, "llama")
    assert (reply.manifest, reply.segment.size_bytes, reply.share.readers) == (b"\x00\xff", MIB, 1)
    a.descriptor(1, "rb").close()
    assert a.read(2, "llama") == b.read(1, "llama") == b"mine"
    assert a.shares()["llama"].readers == 2
    assert a.bank().leased_bytes == MIB


def test_readers_keep_the_version_that_they_attached(daemon, connect):
    publisher, reader = connect(daemon), connect(daemon)
    publisher.publish("w", b"old!", MIB)
    reader.read(1, "w")
    publisher.publish("w", b"new!", 2 * MIB, replace=True)
    assert (reader.read(1, "w"), reader.read(2, "w")) == (b"old!", b"new!")
    publisher.unpublish("w")
    assert not reader.shares()
    assert reader.read(2, "w") == b"new!"
    assert reader.bank().leased_bytes == 3 * MIB
    reader.release(1)
    reader.await_leased(2 * MIB)
    reader.close()
    publisher.await_leased(0)


def test_a_missing_share_is_named_with_the_remedy(daemon, connect):
    client = connect(daemon)
    with refused(Code.NOT_FOUND, '"llama"', "Publish it", "mtierctl shares"):
        client.attach(1, "llama")
    with refused(Code.NOT_FOUND, '"llama"'):
        client.unpublish("llama")
    with refused(Code.NOT_FOUND, 'no user "meta-llama"', "USER/NAME"):
        client.attach(1, "meta-llama/7b")
    assert client.shares("llama") == client.shares("meta-llama/7b") == {}


def test_a_transient_share_ends_with_its_last_holder(daemon, connect):
    publisher, reader = connect(daemon), connect(daemon)
    assert not publisher.publish("read", size=MIB, transient=True).keep
    publisher.publish("unread", size=2 * MIB, transient=True)
    publisher.publish("replaced", size=4 * MIB, transient=True)
    reader.publish("replaced", size=8 * MIB, replace=True)
    reader.read(1, "unread")
    reader.release(1)
    reader.read(1, "read")
    reader.await_leased(11 * MIB)
    publisher.close()
    reader.await_leased(9 * MIB)
    assert reader.read(2, "read") == b"data"
    reader.release(1, 2)
    assert list(reader.shares()) == ["replaced"]
    reader.await_leased(8 * MIB)


def test_names_are_exact_and_may_be_in_any_script(daemon, connect):
    names = ["a", "A", " a", "a ", ".", "..", "a\\b", "-", "n" * 255, "\u6a21\u578b"]
    names += ["\xe9", "e\u0301", "\u0645\u06cc\u200c\u062e", "\u05d0\u200f", "\u0915\u094d\u200d"]
    client = connect(daemon)
    for number, name in enumerate(names):
        client.publish(name, bytes([number]))
    assert sorted(client.shares()) == sorted(names)
    for number, name in enumerate(names):
        assert client.read(1 + number, f"{os.geteuid()}/{name}", 1) == bytes([number])
        assert list(client.shares(name)) == [name]


def test_a_wrong_name_is_refused_with_its_reason(daemon, connect):
    client = connect(daemon)
    client.lease(1, MIB)
    for name, reason in [
        (b"", "empty"),
        (b"n" * 256, "256 bytes"),
        (b"caf\xe9", "UTF-8"),
        (b"a\0b", "control"),
        (b"a\x1b[2J", "\\x1b"),
        ("a\u202eb".encode(), "control"),
        (b"a/b/c", "slash"),
    ]:
        with refused(Code.INVALID_ARGUMENT, reason):
            client.call("Publish", lease_id=1, name=name)
        with refused(Code.INVALID_ARGUMENT, reason):
            client.attach(2, name)
        for method in ("Unpublish", "ListShares"):
            with refused(Code.INVALID_ARGUMENT, reason):
                client.call(method, name=name)
    with refused(Code.INVALID_ARGUMENT, "slash"):
        client.call("Publish", lease_id=1, name=b"root/a")


def test_a_refused_publish_leaves_a_lease_that_can_be_written(daemon, connect):
    client = connect(daemon)
    client.publish("taken")
    with client.map(1, MIB), refused(Code.FAILED_PRECONDITION, "still mapped", "unmap"):
        client.call("Publish", lease_id=1, name=b"taken", replace=True)
    with refused(Code.ALREADY_EXISTS, '"taken"', "replace"):
        client.call("Publish", lease_id=1, name=b"taken")
    client.fill(1, b"more", MIB)
    client.call("Publish", lease_id=1, name=b"free")
    assert (client.read(2, "taken"), client.read(3, "free")) == (b"data", b"more")


def test_a_segment_that_can_no_longer_be_sealed_is_not_published(daemon, connect):
    client = connect(daemon)
    client.ask(1, MIB).result()
    with client.descriptor(1) as file:
        fcntl.fcntl(file, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SEAL)
    with refused(Code.FAILED_PRECONDITION, "F_SEAL_SEAL"):
        client.call("Publish", lease_id=1, name=b"w")
    assert not client.shares()


def test_an_id_is_a_lease_or_a_hold_and_never_both(daemon, connect):
    client = connect(daemon)
    client.publish("a")
    client.publish("b")
    client.lease(1, MIB)
    client.read(2, "a")
    with refused(Code.INVALID_ARGUMENT, "is a lease"):
        client.attach(1, "a")
    with refused(Code.INVALID_ARGUMENT, "another share"):
        client.attach(2, "b")
    with refused(Code.INVALID_ARGUMENT, "is a hold"):
        client.lease(2, MIB)
    with refused(Code.INVALID_ARGUMENT, "no lease 2"):
        client.call("Publish", lease_id=2, name=b"c")
    with refused(Code.FAILED_PRECONDITION, "MEMFD"):
        client.attach(3, "b", accepted_handles=[CUDA_FD])
    assert [share.readers for share in client.shares().values()] == [1, 0]


def test_holds_count_towards_a_clients_limit_of_leases(daemon, connect):
    client = connect(daemon)
    client.publish("w")
    client.lease(1, MIB)
    for hold in range(2, 8193):
        client.read(hold, "w")
    with refused(Code.RESOURCE_EXHAUSTED, "limit of 8192"):
        client.attach(9000, "w")
    client.release(1)
    client.read(1, "w")
    with refused(Code.RESOURCE_EXHAUSTED, "limit of 8192"):
        client.lease(9000, MIB)


def test_an_observer_may_list_and_remove_but_not_hold(daemon, connect):
    connect(daemon).publish("w")
    observer = connect(daemon, observer=True)
    with refused(Code.PERMISSION_DENIED, "observer", "attach"):
        observer.attach(1, "w")
    with refused(Code.PERMISSION_DENIED, "observer", "publish"):
        observer.call("Publish", lease_id=1, name=b"x")
    assert list(observer.shares()) == ["w"]
    observer.unpublish("w")
    observer.await_leased(0)


def assert_cannot_change(descriptor, size):
    libc = ctypes.CDLL(None, use_errno=True)
    punch_hole = 3
    assert libc.fallocate(descriptor, punch_hole, ctypes.c_long(0), ctypes.c_long(size)) == -1
    for change in [
        lambda: os.pwrite(descriptor, b"evil", 0),
        lambda: os.ftruncate(descriptor, 0),
        lambda: os.ftruncate(descriptor, 2 * size),
        lambda: os.posix_fallocate(descriptor, size, size),
        lambda: mmap.mmap(descriptor, size),
        lambda: fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SEAL),
    ]:
        with pytest.raises(OSError, match=r"not permitted|denied|Bad file|Invalid argument"):
            change()
    with mmap.mmap(descriptor, size, flags=mmap.MAP_PRIVATE) as own:
        own[:4] = b"evil"
        with pytest.raises(OSError, match=r"denied|Invalid argument"):
            own.madvise(mmap.MADV_REMOVE)


def test_nobody_can_change_a_host_share(daemon, connect):
    publisher, reader = connect(daemon), connect(daemon)
    data = os.urandom(4 * MIB)
    publisher.ask(1, len(data)).result()
    with publisher.descriptor(1) as kept:
        kept.write(data)
        publisher.call("Publish", lease_id=1, name=b"w")
        assert_cannot_change(kept.fileno(), len(data))

    reader.attach(1, "w")
    with reader.descriptor(1, "rb") as file:
        assert fcntl.fcntl(file, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
        assert_cannot_change(file.fileno(), len(data))
        with open(f"/proc/self/fd/{file.fileno()}", "r+b") as reopened:
            assert_cannot_change(reopened.fileno(), len(data))
        libc = ctypes.CDLL(None)
        libc.mmap.restype = ctypes.c_void_p
        size = ctypes.c_size_t(len(data))
        shared = (mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), ctypes.c_long(0))
        view = ctypes.c_void_p(libc.mmap(None, size, *shared))
        assert ctypes.string_at(view, 4) == data[:4]
        assert libc.mprotect(view, size, mmap.PROT_READ | mmap.PROT_WRITE) == -1
        assert libc.madvise(view, size, mmap.MADV_REMOVE) == -1
        libc.munmap(view, size)
    assert reader.read(2, "w", 2 * len(data)) == data


def test_the_largest_manifest_reaches_more_readers_than_are_served_at_once(daemon, connect):
    client = connect(daemon)
    manifest = os.urandom(32 * MIB)
    with refused(Code.INVALID_ARGUMENT, "manifest", "32.0 MiB"):
        client.publish("w", manifest=manifest + b"!")
    client.publish("w", manifest=manifest)
    calls = [client.start("Attach", lease_id=i, name=b"w", accepted_handles=[1]) for i in (1, 2, 3)]
    assert all(call.result().manifest == manifest for call in calls)
    with refused(Code.RESOURCE_EXHAUSTED, str(256 * KIB)):
        client.attach(4, bytes(MIB))


def test_a_bank_that_shares_have_filled_says_so(daemon, connect):
    client = connect(daemon)
    client.publish("w", size=12 * MIB)
    remedy = "set overflow on the bank, or run: mtierctl resize ram 24MiB"
    with refused(Code.RESOURCE_EXHAUSTED, "shares hold 12.0 MiB", "mtierctl shares", remedy):
        client.lease(1, 8 * MIB)
    client.unpublish("w")
    assert client.lease(1, 8 * MIB).size_bytes == 8 * MIB


def test_a_removed_share_counts_while_a_process_still_maps_it(daemon, connect):
    owner, reader = connect(daemon), connect(daemon)
    owner.bank()
    reader.bank()
    descriptors = open_descriptors(daemon)
    owner.publish("w", size=16 * MIB)
    reader.attach(1, "w")
    with reader.descriptor(1, "rb") as file:
        view = mmap.mmap(file.fileno(), MIB, flags=mmap.MAP_PRIVATE)
    with view:
        reader.release(1)
        owner.unpublish("w")
        with refused(Code.RESOURCE_EXHAUSTED, "still mapped"):
            owner.lease(1, MIB)
        assert view[:4] == b"data"
    owner.await_leased(0)
    until(lambda: open_descriptors(daemon) <= descriptors, "descriptors to close")
