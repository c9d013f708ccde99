"""Runs clang-tidy on C and C++ files, leaving out those that have passed as they now stand.

A pass is remembered by a hash of all that could change it. The checkout's own path is no part of
that hash, so clones share the cache. Run it from the repository root.
"""

from __future__ import annotations

import argparse
import hashlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path.cwd()
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mtier" / "clang-tidy"
JOBS = 2
# It passes over system headers, which makes it four times as fast as version 14.
PROGRAM = shutil.which("clang-tidy-22") or "clang-tidy"

# The analyzer takes minutes over GoogleTest's and Google Benchmark's macros.
NOT_ANALYZED = ("tests", "bench")
# The flags were chosen for GCC.
TOLERANCE = ("-Wno-unknown-warning-option", "-Wno-ignored-optimization-argument")
# Checks the annotations of common/mutex.h, which GCC ignores.
LOCK_CHECKS = ("-Wthread-safety",)
# Most of the analyzer's time would go to the few functions in which it gives up anyway.
BUDGET = ("-Xclang", "-analyzer-config", "-Xclang", "max-nodes=25000")
LINE_MARKER = re.compile(rb'^# \d+ "(/[^"]+)"', re.MULTILINE)
UNITY_MEMBER = re.compile(r'#include "(.+)"')


@dataclass(frozen=True)
class Command:
    """How the build compiles a file, less its input and output."""

    directory: str
    compiler: str
    flags: tuple[str, ...]


def read_commands(build: Path) -> dict[Path, Command]:
    commands = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        compiler, *words = shlex.split(entry["command"])
        output = words.index("-o")
        del words[output : output + 2]
        flags = tuple(word for word in words if word not in ("-c", "-Werror", entry["file"]))
        source = Path(entry["file"])
        members = UNITY_MEMBER.findall(source.read_text()) if source.parent.name == "Unity" else []
        for path in members or [source]:
            commands[Path(path)] = Command(entry["directory"], compiler, flags)
    return commands


def command_for(source: Path, commands: dict[Path, Command]) -> Command | None:
    """A file that this configuration does not build borrows from its nearest neighbour."""
    alike = [path for path in commands if path.suffix == source.suffix]
    if not alike:
        return None
    return commands[
        max(alike, key=lambda path: len(Path(os.path.commonpath([path, source])).parts))
    ]


def fingerprint(source: Path, command: Command, settings: bytes) -> str | None:
    """None if the file does not preprocess, which clang-tidy will explain."""
    preprocessed = subprocess.run(
        [command.compiler, *command.flags, "-E", source],
        cwd=command.directory,
        capture_output=True,
        check=False,
    )
    if preprocessed.returncode != 0:
        return None
    # Preprocessing drops comments and macro definitions, and clang-tidy reads both.
    included = {Path(os.fsdecode(name)) for name in LINE_MARKER.findall(preprocessed.stdout)}
    own = sorted(path for path in included | {source} if ROOT in path.parents and path.is_file())
    digest = hashlib.sha256()
    for part in (
        settings,
        os.fsencode("\0".join(command.flags)),
        preprocessed.stdout,
        *(path.read_bytes() for path in own),
    ):
        digest.update(hashlib.sha256(part.replace(os.fsencode(ROOT), b"")).digest())
    return digest.hexdigest()


def check(source: Path, command: Command | None, version: bytes) -> tuple[str, str]:
    """Returns "cached", "passed" or "failed", and what to show."""
    if command is None:
        return (
            "failed",
            f"{source}: the build compiles no {source.suffix} file to take flags from\n",
        )
    tidy = [PROGRAM, "--quiet", str(source)]
    if source.relative_to(ROOT).parts[0] in NOT_ANALYZED:
        tidy.append("--checks=-clang-analyzer-*")
    config = subprocess.check_output([*tidy, "--dump-config", "--"])
    settings = version + re.sub(rb"(?m)^User:.*$", b"", config)
    key = fingerprint(source, command, settings)
    if key and (CACHE / key).exists():
        return "cached", ""
    result = subprocess.run(
        [*tidy, "--", *command.flags, *TOLERANCE, *LOCK_CHECKS, *BUDGET],
        cwd=command.directory,
        capture_output=True,
        text=True,
        errors="replace",
        check=False,
    )
    if result.returncode != 0:
        return "failed", result.stdout + result.stderr
    # The file may have been edited meanwhile.
    if key and key == fingerprint(source, command, settings):
        (CACHE / key).touch()
    return "passed", ""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="the directory with compile_commands.json")
    parser.add_argument("sources", type=Path, nargs="+")
    arguments = parser.parse_args()
    if not (arguments.build / "compile_commands.json").exists():
        parser.error(f"{arguments.build} has no compile_commands.json. Run scripts/setup --tests")

    commands = read_commands(arguments.build)
    version = re.sub(rb"Host CPU:.*", b"", subprocess.check_output([PROGRAM, "--version"]))
    CACHE.mkdir(parents=True, exist_ok=True)
    counts = {"cached": 0, "passed": 0, "failed": 0}
    sources = [ROOT / source for source in arguments.sources]
    with ThreadPoolExecutor(JOBS) as pool:
        results = pool.map(lambda path: check(path, command_for(path, commands), version), sources)
        for outcome, report in results:
            counts[outcome] += 1
            print(report, end="", flush=True)
    print("clang-tidy: {cached} unchanged, {passed} clean, {failed} with findings".format(**counts))
    return 1 if counts["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
