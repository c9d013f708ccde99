"""Gathers the licence notices of bundled code, from its conda or Debian packages."""

from __future__ import annotations

import re
import shutil
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

import conda

COMMON_LICENCES = Path("/usr/share/common-licenses")
# The LGPL 3 and GCC's exception only add to this, and conda's packages leave it out.
GPL = COMMON_LICENCES / "GPL-3"
PREFACE = """\
The libraries and headers that these binaries hold, each with the package that it came from. The
notice is PACKAGE.txt, and the licences that the notices cite are in common-licenses/.

PACKAGE=VERSION is a source package of the distribution: apt-get source PACKAGE=VERSION.
PACKAGE=VERSION=BUILD is a package of conda-forge, whose info/recipe names its source and patches.

No code was changed. Libraries, symbols and symbol versions were renamed, and the builder's paths
were blanked, by scripts/bundle/for_wheel.py in mtier's source.
"""


def query(*arguments: str) -> str:
    if not shutil.which("dpkg-query"):
        return ""
    command = ["dpkg-query", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout


def debian_notice_of(file: Path) -> tuple[str, list[Path]]:
    """Its source package as NAME=VERSION, and the files of that one's licence."""
    # dpkg may know /usr/lib/x as /lib/x.
    found = query("--search", str(file), str(file).removeprefix("/usr"))
    package = next(iter(re.findall(r"^(\S+): /", found, re.MULTILINE)), "")
    notice = Path("/usr/share/doc", package.partition(":")[0], "copyright")
    if not (package and notice.exists()):
        return "", []
    return query("--show", "--showformat=${source:Package}=${source:Version}", package), [notice]


def write_notices(files: Iterable[Path], directory: Path) -> None:
    (directory / COMMON_LICENCES.name).mkdir(parents=True)
    lines, cited = [], {GPL}
    for file in sorted(files):
        source, texts = conda.notice_of(file) or debian_notice_of(file)
        if not texts:
            print(f"warning: add the licence of {file} if you pass the wheel on", file=sys.stderr)
            lines.append(f"{file.name}: no notice was found")
            continue
        lines.append(f"{file.name}: {source}")
        notice = b"\n".join(text.read_bytes() for text in texts)
        (directory / f"{source.partition('=')[0]}.txt").write_bytes(notice)
        names = re.findall(rf"{COMMON_LICENCES}/([\w.-]*\w)", notice.decode(errors="replace"))
        cited.update(COMMON_LICENCES / name for name in names)
    for licence in filter(Path.exists, cited):
        shutil.copyfile(licence, directory / COMMON_LICENCES.name / licence.name)
    (directory / "README").write_text("\n".join([PREFACE, *lines, ""]))
