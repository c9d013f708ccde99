"""Gathers the licence notices of bundled libraries, from the Debian packages that they came in."""

from __future__ import annotations

import re
import shutil
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

# These are compiled in, so no shared library stands for them.
HEADERS = (Path("/usr/include/CLI/CLI.hpp"), Path("/usr/include/nlohmann/json.hpp"))
COMMON_LICENCES = Path("/usr/share/common-licenses")
PREFACE = """\
The libraries in this wheel, each with the source package that it was built from. That is available
from the distribution: apt-get source PACKAGE=VERSION. Its notice is PACKAGE.txt, and the licences
that the notices cite are in common-licenses/.
"""


def query(*arguments: str) -> str:
    if not shutil.which("dpkg-query"):
        return ""
    command = ["dpkg-query", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout


def package_of(file: Path) -> str:
    """Empty if there is none. dpkg may know /usr/lib/x as /lib/x."""
    found = query("--search", str(file), str(file).removeprefix("/usr"))
    return next(iter(re.findall(r"^(\S+): /", found, re.MULTILINE)), "")


def write_notices(libraries: Iterable[Path], directory: Path) -> None:
    (directory / COMMON_LICENCES.name).mkdir(parents=True)
    lines = []
    for file in sorted([*libraries, *HEADERS]):
        package = package_of(file)
        notice = Path("/usr/share/doc", package.partition(":")[0], "copyright")
        if not (package and notice.exists()):
            print(f"warning: add the licence of {file} if you pass the wheel on", file=sys.stderr)
            lines.append(f"{file.name}: no notice was found")
            continue
        source = query("--show", "--showformat=${source:Package}=${source:Version}", package)
        lines.append(f"{file.name}: {source}")
        shutil.copyfile(notice, directory / f"{source.partition('=')[0]}.txt")
        for name in re.findall(rf"{COMMON_LICENCES}/([\w.-]*\w)", notice.read_text("utf-8")):
            if (COMMON_LICENCES / name).exists():
                shutil.copyfile(COMMON_LICENCES / name, directory / COMMON_LICENCES.name / name)
    (directory / "README").write_text("\n".join([PREFACE, *lines, ""]))
