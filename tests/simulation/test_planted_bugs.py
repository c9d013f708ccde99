"""The simulation is worth something only if it fails when the product is wrong."""

import subprocess

import pytest

from tests.planting import build_with_bug

# The file, a piece of it, what takes its place, and the invariant that must then be violated.
BUGS = {
    "an ended segment is never uncounted": (
        "daemon/ledger/ledger.cc",
        "  account.leased -= entry.size;\n",
        "",
        "bytes add up",
    ),
    "the user's quota is ignored": (
        "daemon/ledger/ledger.cc",
        "{left.bank, left.client, left.user}",
        "{left.bank, left.client}",
        "no grant passes",
    ),
    "a dead client's holds stay": (
        "daemon/ledger/shares.cc",
        "while (holds_.contains(client))",
        "if (holds_.contains(client))",
        "a dead client ends at zero",
    ),
    "a publisher that is back is not believed": (
        "daemon/ledger/shares.cc",
        "  kept.publisher = client;\n  publishers_.emplace(client, *segment);\n",
        "",
        "bytes add up",
    ),
    "a notice leaves out the banks to trim": (
        "daemon/service/client_table.cc",
        "    client.trim.insert(trim.begin(), trim.end());\n",
        "",
        "a full bank asks for caches first",
    ),
    "a lease that is given up while it is made stays counted": (
        "daemon/service/leases.cc",
        "    state_.reaper.Add(id, std::move(segment));\n",
        "",
        "bytes add up",
    ),
    "a share that cannot be stored does not stay a lease": (
        "daemon/service/share_directory.cc",
        "state_.storing.erase({client, lease}) > 0 &&",
        "state_.storing.erase({client, lease}) == 0 &&",
        "bytes add up",
    ),
    "the rest of a piece starts too early": (
        "client/arena/heap.cc",
        ".offset = piece.offset + size,",
        ".offset = piece.offset + size - kAlignment,",
        "no two blocks overlap",
    ),
    "a freed block does not wait for its transfer": (
        "client/arena/block_table.cc",
        "std::ranges::any_of(one.waits, Pending) ||",
        "",
        "no two blocks overlap|no segment goes",
    ),
    "a wait for room ignores its deadline": (
        "client/arena/bank_chooser.cc",
        "false; Clock::now() < deadline; waited",
        "false; Clock::now() < Deadline::max(); waited",
        "every waiter finishes",
    ),
    "banks keep their old numbers after a restart": (
        "client/arena/bank_table.cc",
        "pool.unlisted || now->id == pool.bank.id",
        "pool.unlisted || now->name == pool.bank.name",
        "a block knows its bank",
    ),
}


@pytest.mark.full
@pytest.mark.parametrize("bug", BUGS)
def test_it_is_caught(bug, tmp_path):
    name, right, wrong, invariants = BUGS[bug]
    simulation = build_with_bug("bin/simulation", name, right, wrong, tmp_path)
    ran = subprocess.run([simulation], capture_output=True, text=True, check=False)
    assert any(f"violated: {one}" in ran.stderr for one in invariants.split("|")), ran
    replay = [simulation, *ran.stderr.split()[-2:]]
    assert subprocess.run(replay, capture_output=True, text=True, check=False).stderr == ran.stderr
