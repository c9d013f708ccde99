"""Packs the wheel's binaries as a service, for a node that cannot use the Debian package.

The tarball unpacks in /usr/local. What is not compiled, such as the units and the manual pages,
comes from the install of a finished build.
"""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import tempfile
import zipfile
from pathlib import Path

from binaries import binaries_under, install

PREFIX = "usr/local"
FROM_THE_BUILD = (
    "lib/systemd",
    "lib/sysusers.d",
    "share/bash-completion",
    "share/fish",
    "share/man",
    "share/zsh",
)


def add_install(build: Path, scratch: Path, tree: Path) -> None:
    install(build, scratch, f"/{PREFIX}")
    for name in FROM_THE_BUILD:
        shutil.copytree(scratch / PREFIX / name, tree / name)
    # Not in /etc, where unpacking a later version would overwrite the node's own.
    shutil.copytree(scratch / "etc", tree / "share/mtier/etc")


def add_wheel(wheel: Path, scratch: Path, tree: Path) -> None:
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(scratch)
    native = scratch / "mtier_native"
    (native / "lib/mtier_python.abi3.so").unlink()
    for binary in binaries_under(native):
        binary.chmod(0o755)
    for name in ("bin", "lib"):
        shutil.copytree(native / name, tree / name, dirs_exist_ok=True)
    shutil.copytree(native / "licenses", tree / "share/mtier/licenses")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("wheel", type=Path, help="the tarball is written beside it")
    arguments = parser.parse_args()
    os.umask(0o022)

    name, version, *_, platform = arguments.wheel.stem.split("-")
    tarball = arguments.wheel.with_name(f"{name}-{version}-{platform}.tar.gz")
    with tempfile.TemporaryDirectory() as scratch:
        tree = Path(scratch, "tree")
        add_install(arguments.build, Path(scratch, "install"), tree)
        add_wheel(arguments.wheel, Path(scratch, "wheel"), tree)
        tar = ["tar", "--create", "--gzip", "--sort=name", "--owner=root:0", "--group=root:0"]
        subprocess.run([*tar, "--file", tarball, "-C", tree, "bin", "lib", "share"], check=True)
    print(tarball)


if __name__ == "__main__":
    main()
