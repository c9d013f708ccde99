"""The simulation is worth something only if it fails when the product is wrong."""

import json
import shlex
import subprocess

import pytest

from tests.harness import BUILD, ROOT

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
    "the rest of a piece starts too early": (
        "client/arena/heap.cc",
        ".offset = piece.offset + size,",
        ".offset = piece.offset + size - kAlignment,",
        "no two blocks overlap",
    ),
    "a freed block does not wait for its transfer": (
        "client/arena/blocks.cc",
        "retiring.waits.end(), Pending)) return false;",
        "retiring.waits.begin(), Pending)) return false;",
        "no two blocks overlap|no segment goes",
    ),
    "a wait for room ignores its deadline": (
        "client/arena/arena.cc",
        "false; Clock::now() < deadline; waited",
        "false; Clock::now() < Deadline::max(); waited",
        "every waiter finishes",
    ),
    "banks keep their old numbers after a restart": (
        "client/arena/arena_routes.cc",
        "pool.unlisted || now->id == pool.bank.id",
        "pool.unlisted || now->name == pool.bank.name",
        "a block knows its bank",
    ),
}


@pytest.mark.parametrize("bug", BUGS)
def test_it_is_caught(bug, tmp_path):
    name, right, wrong, invariants = BUGS[bug]
    source = (ROOT / name).read_text()
    assert source.count(right) == 1, "the code has changed; plant the bug anew"
    (tmp_path / "bug.cc").write_text(source.replace(right, wrong))

    commands = json.loads((BUILD / "compile_commands.json").read_text())
    [compile_it] = (entry["command"] for entry in commands if entry["file"] == str(ROOT / name))
    flags = [word for word in shlex.split(compile_it) if word.startswith(("-D", "-std"))]
    link = subprocess.check_output(["ninja", "-t", "commands", "-s", "bin/simulation"], cwd=BUILD)
    compiler, *words = shlex.split(link.decode().split("&&")[1])
    words[words.index("-o") + 1] = tmp_path / "simulation"
    # Ahead of the libraries, the changed file takes the place of theirs.
    planted = [*flags, f"-I{ROOT}", f"-I{ROOT}/client/include", tmp_path / "bug.cc"]
    subprocess.run([compiler, *planted, *words, "-O0"], cwd=BUILD, check=True)

    ran = subprocess.run([tmp_path / "simulation"], capture_output=True, text=True, check=False)
    assert any(f"violated: {one}" in ran.stderr for one in invariants.split("|")), ran
    replay = [tmp_path / "simulation", *ran.stderr.split()[-2:]]
    assert subprocess.run(replay, capture_output=True, text=True, check=False).stderr == ran.stderr
