"""Packs a finished build, and all that it needs but glibc, into one tarball for a GPU machine."""

from __future__ import annotations

import argparse
import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

from binaries import add_binary, libraries_of

ROOT = Path(__file__).resolve().parents[2]
NAME = "mtier-gpu-check"

BUILT = (
    "bin/mtierd",
    "bin/mtierctl",
    "bin/cuda_conformance",
    "lib/libmtier.so",
    "lib/libmtier_kernels.so.0",
    "lib/mtier_python.abi3.so",
)
# The plug-in is loaded by name, so ldd does not list it.
IF_BUILT = ("bin/bench_*", "lib/libmtier_ucx.so")
STARTUP_HOOK = "lib/mtier"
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
    "tests/ctl/__init__.py",
    "tests/ctl/support.py",
    "tests/harness.py",
    "tests/python",
    "tests/training",
)
# The docs do not travel.
LEFT_OUT = shutil.ignore_patterns("__pycache__", "test_docs.py")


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
            shutil.copytree(ROOT / name, bundle / name, ignore=LEFT_OUT)
        else:
            shutil.copy(ROOT / name, bundle / name)
    shutil.copy(Path(__file__).with_name("gpu_check_run.py"), bundle / "run")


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
        shutil.copytree(build / STARTUP_HOOK, bundle / STARTUP_HOOK, ignore=LEFT_OUT)
        add_sources(bundle)
        packed = Path(scratch, tarball.name)
        with tarfile.open(packed, "w:gz", compresslevel=6) as archive:
            archive.add(bundle, NAME, filter=without_owner)
        packed.replace(tarball)
    print(f"{tarball}: {tarball.stat().st_size / (1 << 20):.1f} MiB. On the GPU machine:")
    print(f"  tar xf {tarball.name} && {NAME}/run OUT_DIR")


if __name__ == "__main__":
    main()
