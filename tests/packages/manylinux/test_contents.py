"""What the manylinux wheel holds."""

import json
import os
import re
import zipfile

from tests.harness import ROOT
from tests.packages.manylinux.support import TOOLCHAIN
from tests.packages.support import run


def test_but_for_the_ucx_plug_in_auditwheel_needs_no_exception(wheel, tmp_path):
    rest = tmp_path / wheel.name
    with zipfile.ZipFile(wheel) as source, zipfile.ZipFile(rest, "w") as target:
        for name in source.namelist():
            data = source.read(name)
            # Emptied and not left out, since RECORD lists it.
            target.writestr(name, b"" if name.endswith("/libmtier_ucx.so") else data)
    report = json.loads(run(TOOLCHAIN / "bin/auditwheel", "show", "--json", rest))
    assert int(re.match(r"manylinux_2_(\d+)_", report["overall_tag"])[1]) <= 28
    assert wheel.name.endswith(f"-manylinux_2_28_{os.uname().machine}.whl")


def test_auditwheel_had_to_add_no_library(wheel):
    # One that it added would have public symbols, and no notice.
    with zipfile.ZipFile(wheel) as archive:
        assert not [name for name in archive.namelist() if name.startswith("mtier.libs")]


def test_no_file_names_the_place_where_it_was_built(wheel):
    with zipfile.ZipFile(wheel) as archive:
        assert not [name for name in archive.namelist() if bytes(ROOT) in archive.read(name)]
