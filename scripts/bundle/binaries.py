"""Finds the libraries of a binary, and copies binaries so that they work wherever they land."""

from __future__ import annotations

import os
import re
import subprocess
import sys
from pathlib import Path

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
            sys.exit(f"error: {binary} needs {name}, which is missing. Install it")
        found[name] = Path(place)
    return found


def add_binary(source: Path, target: Path) -> None:
    """Copies a binary into a bin/ or lib/, from where it looks in that lib/ first."""
    target.parent.mkdir(exist_ok=True)
    # In this order: strip can damage a file that patchelf has grown.
    subprocess.run(["strip", "--strip-unneeded", "-o", target, source], check=True)
    # An RPATH, unlike a RUNPATH, wins over the machine's LD_LIBRARY_PATH.
    subprocess.run(
        ["patchelf", "--force-rpath", "--set-rpath", "$ORIGIN/../lib", target], check=True
    )
    target.chmod(0o755)


def install(build: Path, root: Path, prefix: str, *flags: str) -> None:
    """Installs a finished build under `root`, as if that were /."""
    command = ["cmake", "--install", str(build), "--prefix", prefix, *flags]
    variables = {**os.environ, "DESTDIR": str(root)}
    subprocess.run(command, env=variables, stdout=subprocess.DEVNULL, check=True)


def binaries_under(prefix: Path) -> list[Path]:
    """The programs and shared libraries of an install, without the links to them."""
    found = [*prefix.glob("bin/*"), *prefix.glob("lib*/**/*.so*")]
    return sorted(path for path in found if not path.is_symlink())


def soname_of(binary: Path) -> str:
    """The name that a library is loaded by; empty for a program or a plug-in."""
    listing = subprocess.check_output(["objdump", "--private-headers", binary], text=True)
    return "".join(re.findall(r"^\s+SONAME\s+(\S+)$", listing, re.MULTILINE))
