"""Gives the symbols of bundled libraries names of their own.

The loader takes each symbol from the first library in the process that has it, whichever library
was linked against. Under their usual names, part of our C++ runtime would so be replaced with the
older one that PyTorch has loaded, and part of our protobuf with another wheel's.
"""

from __future__ import annotations

import re
import struct
import subprocess
import tempfile
from collections.abc import Collection
from pathlib import Path

# Demanglers read this as the mark of a clone, so a backtrace still shows the name.
SUFFIX = ".mtier"
# The versions of glibc and libgcc_s. libstdc++ defines a few of their names as well.
MACHINE_VERSION = re.compile(r"@(GLIBC|GCC)_")
# auditwheel takes these for demands on the machine, even where the wheel itself meets them.
BUNDLED_VERSION = re.compile(r"0x(\w{8}) (?:\S+ )*((?:GLIBCXX|CXXABI|ZLIB|LIBATOMIC)_\S+)$", re.M)


def symbols_of(binary: Path, kind: str) -> list[str]:
    """`kind` is "defined" or "undefined". Each is NAME or NAME@VERSION."""
    command = ["nm", "--dynamic", f"--{kind}-only", "--with-symbol-versions", str(binary)]
    return [line.split()[-1] for line in subprocess.check_output(command, text=True).splitlines()]


def names_to_hide(own: Collection[Path], bundled: Collection[Path]) -> set[str]:
    hidden = {symbol for path in bundled for symbol in symbols_of(path, "defined")}
    # mtier's interfaces are in C. Any C++ that it exports is a copy of some library's template.
    hidden |= {s for path in own for s in symbols_of(path, "defined") if s.startswith("_Z")}
    used = (symbol for path in [*own, *bundled] for symbol in symbols_of(path, "undefined"))
    kept = filter(MACHINE_VERSION.search, used)
    return {s.partition("@")[0] for s in hidden} - {s.partition("@")[0] for s in kept}


def elf_hash(name: str) -> int:
    value = 0
    for byte in name.encode():
        value = (value << 4) + byte
        value = (value ^ (value >> 24 & 0xF0)) & 0x0FFFFFFF
    return value


def rename_versions(binary: Path) -> None:
    """To lower case, which takes no more room. patchelf cannot rename versions."""
    listing = subprocess.check_output(["objdump", "-p", "--section-headers", binary], text=True)
    sections = re.findall(r"(?m)^ +\d+ (\S+) +(\w+) +\w+ +\w+ +(\w+)", listing)
    places = {name: slice(int(at, 16), int(at, 16) + int(size, 16)) for name, size, at in sections}
    data = bytearray(binary.read_bytes())

    def replace(section: str, old: bytes, new: bytes) -> None:
        if place := places.get(section):
            data[place] = data[place].replace(old, new)

    for old_hash, name in BUNDLED_VERSION.findall(listing):
        replace(".dynstr", f"\0{name}\0".encode(), f"\0{name.lower()}\0".encode())
        hashes = [struct.pack("=I", value) for value in (int(old_hash, 16), elf_hash(name.lower()))]
        replace(".gnu.version_d", *hashes)
        replace(".gnu.version_r", *hashes)
    binary.write_bytes(data)


def make_private(own: Collection[Path], bundled: Collection[Path]) -> None:
    """Renames the symbols where they are defined, and wherever these binaries use them."""
    with tempfile.NamedTemporaryFile("w") as renames:
        renames.writelines(f"{name} {name}{SUFFIX}\n" for name in names_to_hide(own, bundled))
        renames.flush()
        for path in [*own, *bundled]:
            subprocess.run(["patchelf", "--rename-dynamic-symbols", renames.name, path], check=True)
            rename_versions(path)
