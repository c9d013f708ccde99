"""Packs a finished build, and all that it needs but glibc, into one tarball for a GPU machine."""

from __future__ import annotations

import argparse
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
NAME = "mtier-gpu-check"

BUILT = (
    "bin/mtierd",
    "bin/mtierctl",
    "bin/cuda_conformance",
    "lib/libmtier.so",
    "fake_cuda/libcuda.so.1",
)
# The plug-in is loaded by name, so ldd does not list it.
IF_BUILT = ("bin/bench_*", "lib/libmtier_ucx.so")
SOURCES = (
    "bench",
    "examples",
    "pyproject.toml",
    "python_client",
    "tests/__init__.py",
    "tests/agent/__init__.py",
    "tests/agent/support.py",
    "tests/conformance/answers",
    "tests/conftest.py",
    "tests/harness.py",
    "tests/python",
    "tests/training",
)
# glibc works only with its own loader, and the CUDA driver only with its own kernel module.
FROM_THE_MACHINE = re.compile(r"lib(c|m|mvec|dl|rt|pthread|resolv|util|anl|cuda)\.so\.\d+")


def libraries_of(binary: Path) -> dict[str, Path]:
    """What the loader finds for a binary, directly or not, by the name that is asked for."""
    listing = subprocess.check_output(["ldd", binary], text=True)
    found = {}
    for name, place in re.findall(r"^\t(\S+) => (.+?)(?: \(0x\w+\))?$", listing, re.MULTILINE):
        if FROM_THE_MACHINE.fullmatch(name) or "ld-linux" in name:
            continue
        if place == "not found":
            sys.exit(f"error: {binary} needs {name}, which is missing. Run scripts/setup --tests")
        found[name] = Path(place)
    return found


def add_binary(source: Path, target: Path) -> None:
    target.parent.mkdir(exist_ok=True)
    # In this order: strip can damage a file that patchelf has grown.
    subprocess.run(["strip", "--strip-unneeded", "-o", target, source], check=True)
    # An RPATH, unlike a RUNPATH, wins over the machine's LD_LIBRARY_PATH.
    subprocess.run(
        ["patchelf", "--force-rpath", "--set-rpath", "$ORIGIN/../lib", target], check=True
    )
    target.chmod(0o755)


def add_binaries(build: Path, bundle: Path) -> None:
    wanted = {name: build / name for name in BUILT}
    for pattern in IF_BUILT:
        wanted.update({str(path.relative_to(build)): path for path in sorted(build.glob(pattern))})
    for binary in list(wanted.values()):
        wanted.update({f"lib/{name}": path for name, path in libraries_of(binary).items()})
    # A library with two names stays one file, or a process could load it twice.
    added: dict[Path, Path] = {}
    for name, source in wanted.items():
        target = bundle / name
        first = added.setdefault(source.resolve(), target)
        if first == target:
            add_binary(source, target)
        else:
            target.symlink_to(os.path.relpath(first, target.parent))


def add_sources(bundle: Path) -> None:
    for name in SOURCES:
        (bundle / name).parent.mkdir(parents=True, exist_ok=True)
        if (ROOT / name).is_dir():
            shutil.copytree(
                ROOT / name, bundle / name, ignore=shutil.ignore_patterns("__pycache__")
            )
        else:
            shutil.copy(ROOT / name, bundle / name)
    shutil.copy(Path(__file__).with_name("run.py"), bundle / "run")


def without_owner(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    return member


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="a build directory made with MTIER_TESTS=ON")
    parser.add_argument("tarball", type=Path)
    arguments = parser.parse_args()
    build: Path = arguments.build.resolve()
    tarball: Path = arguments.tarball.resolve()

    needed = [*(build / name for name in BUILT), *(ROOT / name for name in SOURCES)]
    if missing := [str(path) for path in needed if not path.exists()]:
        sys.exit(f"error: the bundle needs {', '.join(missing)}. Run scripts/setup --tests")

    tarball.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=tarball.parent) as scratch:
        bundle = Path(scratch, NAME)
        bundle.mkdir()
        add_binaries(build, bundle)
        add_sources(bundle)
        packed = Path(scratch, tarball.name)
        with tarfile.open(packed, "w:gz", compresslevel=6) as archive:
            archive.add(bundle, NAME, filter=without_owner)
        packed.replace(tarball)
    print(f"{tarball}: {tarball.stat().st_size / (1 << 20):.1f} MiB. On the GPU machine:")
    print(f"  tar xf {tarball.name} && {NAME}/run OUT_DIR")


if __name__ == "__main__":
    main()
