"""Packs a finished build into two Debian packages.

mtier-dev is the install's component `dev`, and mtier is all the rest. Their control files are made
from the templates in debian/.
"""

from __future__ import annotations

import argparse
import gzip
import hashlib
import os
import re
import subprocess
import tempfile
from pathlib import Path

from binaries import binaries_under, install

TEMPLATES = Path(__file__).with_name("debian")
# Its libraries are only suggested: most machines need no UCX, and others have their vendor's.
PLUGIN = "libmtier_ucx.so"


def output_of(*command: str | Path, cwd: Path | None = None) -> str:
    return subprocess.check_output(command, cwd=cwd, text=True).strip()


def files_under(root: Path, pattern: str = "**/*") -> list[Path]:
    """Links count as files."""
    found = (path for path in root.glob(pattern) if path.is_symlink() or path.is_file())
    return sorted(path.relative_to(root) for path in found)


def stage(build: Path, runtime: Path, dev: Path) -> None:
    install(build, runtime, "/usr", "--strip")
    install(build, dev, "/usr", "--strip", "--component", "dev")
    for name in files_under(dev):
        (runtime / name).unlink()
    for name in files_under(runtime, "**/*.abi3.so"):  # Python's module comes in the wheel
        (runtime / name).unlink()
    subprocess.run(["find", runtime, "-type", "d", "-empty", "-delete"], check=True)
    for name in files_under(runtime, "usr/share/man/*/*.[1-8]"):
        (runtime / f"{name}.gz").write_bytes(gzip.compress((runtime / name).read_bytes(), mtime=0))
        (runtime / name).unlink()


def library_dependencies(root: Path) -> dict[str, str]:
    binaries = binaries_under(root / "usr")
    command = ["dpkg-shlibdeps", "-O", "--warnings=0", "-xmtier"]
    command += [f"-e{path}" for path in binaries if path.name != PLUGIN]
    command += ["-dSuggests", *(f"-e{path}" for path in binaries if path.name == PLUGIN)]
    # It works only in a source package, and takes a directory with DEBIAN for the one being built.
    (root / "DEBIAN").mkdir()
    (root.parent / "control").touch()
    found = dict(
        line.split("=", 1) for line in output_of(*command, cwd=root.parents[1]).split("\n")
    )
    return {"depends": found["shlibs:Depends"], "suggests": found.get("shlibs:Suggests", "")}


def services(root: Path) -> str:
    """The units as words for the shell. A template stands for all of its instances."""
    units = files_under(root / "usr/lib/systemd/system", "*.service")
    return " ".join(f"'{unit.name.replace('@.', '@*.')}'" for unit in units)


def pack(root: Path, values: dict[str, str], out: Path) -> Path:
    control = root / "DEBIAN"
    control.mkdir(exist_ok=True)
    files = [name for name in files_under(root) if not (root / name).is_symlink()]
    settings = [name for name in files if name.parts[0] == "etc"]
    if settings:
        (control / "conffiles").write_text("".join(f"/{name}\n" for name in settings))
    sums = (f"{hashlib.md5((root / name).read_bytes()).hexdigest()}  {name}\n" for name in files)
    (control / "md5sums").write_text("".join(sums))

    kibibytes = sum((root / name).stat().st_size // 1024 + 1 for name in files)
    values = {**values, "size": str(kibibytes)}
    for template in TEMPLATES.glob(f"{root.name}.*"):
        text = re.sub(r"@(\w+)@", lambda match: values[match[1]], template.read_text())
        file = control / template.suffix[1:]
        file.write_text(text)
        file.chmod(0o755 if text.startswith("#!") else 0o644)
    package = out / f"{root.name}_{values['version']}_{values['architecture']}.deb"
    output_of("dpkg-deb", "--root-owner-group", "--build", root, package)
    return package


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("out", type=Path, help="the directory for the packages")
    arguments = parser.parse_args()
    os.umask(0o022)
    arguments.out.mkdir(parents=True, exist_ok=True)

    name = os.environ.get("DEBFULLNAME", "mtier maintainers")
    cache = (arguments.build / "CMakeCache.txt").read_text()
    with tempfile.TemporaryDirectory() as scratch:
        runtime, dev = Path(scratch, "debian/mtier"), Path(scratch, "debian/mtier-dev")
        stage(arguments.build, runtime, dev)
        values = {
            "version": re.findall(r"^CMAKE_PROJECT_VERSION:\w+=(.*)", cache, re.MULTILINE)[0],
            "architecture": output_of("dpkg", "--print-architecture"),
            "maintainer": f"{name} <{os.environ.get('DEBEMAIL', 'root@localhost')}>",
            "services": services(runtime),
            **library_dependencies(runtime),
        }
        for root in (runtime, dev):
            print(pack(root, values, arguments.out))


if __name__ == "__main__":
    main()
