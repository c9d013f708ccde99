"""What the wheel needs to know of a file that came in a conda package."""

from __future__ import annotations

import functools
import json
import os
from pathlib import Path
from typing import Any


def environment_of(file: Path) -> Path | None:
    return next((place for place in file.parents if (place / "conda-meta").is_dir()), None)


@functools.cache
def _records(environment: Path) -> dict[Path, dict[str, Any]]:
    records = [json.loads(path.read_bytes()) for path in environment.glob("conda-meta/*.json")]
    return {environment / name: record for record in records for name in record["files"]}


def notice_of(file: Path) -> tuple[str, list[Path]] | None:
    """Its package as NAME=VERSION=BUILD, and the files of that one's licence."""
    environment = environment_of(file)
    if not (environment and (record := _records(environment).get(file))):
        return None
    texts = [environment / name for name in record["files"] if name.startswith("share/licenses/")]
    texts += sorted(Path(record["extracted_package_dir"], "info/licenses").rglob("*"))
    return "{name}={version}={build}".format(**record), [text for text in texts if text.is_file()]


def forget_environment(source: Path, copy: Path) -> None:
    """Installing wrote the environment's path into the library, as the place of its settings and
    modules. On another machine that path could be anyone's. Nothing can exist under /dev/null."""
    if environment := environment_of(source):
        path = os.fsencode(environment)
        copy.write_bytes(copy.read_bytes().replace(path, b"/dev/null".ljust(len(path), b"/")))
