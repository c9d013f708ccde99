"""Turns a CMake install into the native part of the wheel, with the libraries that it needs.

The loader keeps one library for each name in a process, so each copy gets a name of its own, as
do its symbols. Other wheels' copies, and the system's, can then be loaded beside it.
"""

from __future__ import annotations

import argparse
import hashlib
import re
import subprocess
import tempfile
from pathlib import Path

from binaries import add_binary, binaries_under, libraries_of, soname_of
from conda import forget_environment
from notices import write_notices
from symbols import make_private

# A process can have only one unwinder, and UCX must suit the machine's network drivers.
NOT_BUNDLED = re.compile(r"lib(gcc_s|uc[mpst])\.so\.\d+")


def bundled_for(binary: Path) -> dict[str, Path]:
    """The libraries to bundle that a binary itself names."""
    found = libraries_of(binary)
    needed = subprocess.check_output(["patchelf", "--print-needed", binary], text=True).split()
    return {
        name: found[name].resolve()
        for name in needed
        if name in found and not NOT_BUNDLED.fullmatch(name)
    }


def private_name(library: Path) -> str:
    stem, _, version = (soname_of(library) or library.name).partition(".so")
    return f"{stem}-mtier-{hashlib.sha256(library.read_bytes()).hexdigest()[:8]}.so{version}"


def add_binaries(installed: Path, target: Path) -> list[Path]:
    """Returns the system's libraries that it has copied."""
    own = binaries_under(installed)
    # A wheel has no links, so each library is stored under the name that it is loaded by.
    names = {path: soname_of(path) or path.name for path in own}
    waiting = list(own)
    copies = {}
    while waiting:
        source = waiting.pop()
        renames: list[str] = []
        for name, library in bundled_for(source).items():
            if library not in names:
                names[library] = private_name(library)
                waiting.append(library)
            if names[library] != name:
                renames += ["--replace-needed", name, names[library]]
        is_program = source.parent == installed / "bin"
        copy = copies[source] = target / ("bin" if is_program else "lib") / names[source]
        add_binary(source, copy)
        if source not in own:
            forget_environment(source, copy)
            subprocess.run(["patchelf", "--set-soname", copy.name, copy], check=True)
        if renames:
            subprocess.run(["patchelf", *renames, copy], check=True)
    bundled = [path for path in names if path not in own]
    make_private([copies[path] for path in own], [copies[path] for path in bundled])
    return bundled


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix", type=Path, help="the install, which is replaced")
    parser.add_argument("headers", type=Path, nargs="*", help="one of each library compiled in")
    arguments = parser.parse_args()
    prefix: Path = arguments.prefix.resolve()

    with tempfile.TemporaryDirectory(dir=prefix.parent) as scratch:
        installed = prefix.rename(Path(scratch, "installed"))
        prefix.mkdir()
        write_notices([*add_binaries(installed, prefix), *arguments.headers], prefix / "licenses")
        (installed / "lib/mtier").rename(prefix / "lib/mtier")  # the start-up hook
    # Both fail if a symbol of any library has been left without its definition.
    for program in prefix.glob("bin/*"):
        subprocess.run([program, "--version"], env={"LD_BIND_NOW": "1"}, check=True)


if __name__ == "__main__":
    main()
