"""The bundle for a GPU machine is small, needs nothing but glibc, and runs wherever it lands."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness import BUILD, MIB, ROOT

GLIBC = re.compile(r"(lib(c|m|mvec|dl|rt|pthread|resolv|util|anl)|ld-linux.*)\.so\.\d+")
NINE_MINUTES = 540


@pytest.fixture(scope="module")
def tarball(tmp_path_factory):
    path = tmp_path_factory.mktemp("dist") / "bundle.tar.gz"
    subprocess.run(
        [sys.executable, ROOT / "scripts/bundle/gpu_check_pack.py", BUILD, path], check=True
    )
    return path


@pytest.fixture(scope="module")
def bundle(tarball, tmp_path_factory):
    place = tmp_path_factory.mktemp("gpu") / "another place"
    place.mkdir()
    subprocess.run(["tar", "xf", tarball, "-C", place], check=True)
    return place / "mtier-gpu-check"


@pytest.fixture
def rigged(bundle, tmp_path):
    """A copy whose tests and benchmarks are one line each, to show what `run` makes of them."""

    def rig(*, test, bench):
        copy = shutil.copytree(bundle, tmp_path / "rigged", symlinks=True)
        for directory in ("tests/python", "tests/training", "bench"):
            shutil.rmtree(copy / directory)
            (copy / directory).mkdir()
        (copy / "tests/python/test_one.py").write_text(
            f"import os, pytest\n@pytest.mark.gpu\ndef test_one():\n    {test}\n"
        )
        (copy / "bench/__main__.py").write_text(f"import json, sys\n{bench}\n")
        return copy

    return rig


def bare_environment():
    return {
        "PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin",
        "HOME": os.environ.get("HOME", "/"),
    }


def run(bundle, out, *flags, **variables):
    """Returns the exit status, each step's verdict, and all that is needed to explain them."""
    result = subprocess.run(
        [bundle / "run", *flags, out.name],
        cwd=out.parent,
        env={**bare_environment(), **variables},
        capture_output=True,
        text=True,
        timeout=NINE_MINUTES,
        check=False,
    )
    files = list(out.iterdir())
    assert len(files) <= 8
    assert all(path.is_file() for path in files)
    lines = re.findall(r"^(PASS|FAIL) (\w+)", (out / "summary.txt").read_text(), re.MULTILINE)
    logs = "".join(path.read_text() for path in files if path.suffix == ".log")
    verdicts = {step: verdict for verdict, step in lines}
    return result.returncode, verdicts, result.stdout + result.stderr + logs


def test_bundle_and_repository_fit_in_64_mib(tarball):
    listing = subprocess.check_output(["git", "ls-files", "-z"], cwd=ROOT, text=True)
    files = [ROOT / name for name in listing.split("\0")]
    repository = sum(path.stat().st_size for path in files if path.is_file())
    assert tarball.stat().st_size + repository < 64 * MIB


def test_only_glibc_comes_from_outside(bundle):
    binaries = [path for name in ("bin", "lib", "fake_cuda") for path in (bundle / name).iterdir()]
    benchmarks = {path.name for path in BUILD.glob("bin/bench_*")}
    plugins = {path.name for path in BUILD.glob("lib/libmtier_ucx.so")}
    expected = {"mtierd", "mtierctl", "cuda_conformance", "libmtier.so", *benchmarks, *plugins}
    assert expected <= {path.name for path in binaries}
    for binary in binaries:
        listing = subprocess.check_output(["ldd", binary], env=bare_environment(), text=True)
        for name, place in re.findall(r"^\t(\S+) => (.*)$", listing, re.MULTILINE):
            assert GLIBC.fullmatch(name) or place.startswith(f"{bundle}/"), (binary, name, place)


def test_fake_driver_cannot_shadow_a_real_one(bundle):
    assert list(bundle.rglob("libcuda.so*")) == [bundle / "fake_cuda" / "libcuda.so.1"]


def test_library_loads_beside_the_machines_own_libstdcxx(bundle):
    program = (
        "import ctypes, sys; ctypes.CDLL('libstdc++.so.6'); ctypes.CDLL(sys.argv[1]);"
        "print(open('/proc/self/maps').read())"
    )
    command = [sys.executable, "-c", program, bundle / "lib" / "libmtier.so"]
    maps = subprocess.check_output(command, env=bare_environment(), text=True)
    assert f"{bundle}/lib/libmtier.so" in maps
    assert f"{bundle}/lib/libstdc++" not in maps


@pytest.mark.timeout(NINE_MINUTES + 60)
def test_bundle_passes_on_the_fake_and_says_that_it_is_no_gpu(bundle, tmp_path):
    out = tmp_path / "out"
    status, verdicts, output = run(bundle, out, "--fake", "--quick")
    assert verdicts == {"conformance": "PASS", "tests": "PASS", "bench": "PASS"}, output
    assert status == 0
    assert (out / "summary.txt").read_text().startswith("NOT A GPU RESULT")
    assert (out / "conformance.diff").read_text() == ""
    assert json.loads((out / "bench.json").read_text())


def test_run_without_a_gpu_fails_rather_than_skips(rigged, tmp_path):
    copy = rigged(
        test="assert os.environ['MTIER_TEST_FAKE_CUDA'] == '0'; pytest.skip('no GPU')",
        bench="print(json.dumps(sys.argv[1:]))",
    )
    out = tmp_path / "out"
    status, verdicts, output = run(copy, out, CUDA_VISIBLE_DEVICES="", MTIER_TEST_FAKE_CUDA="1")
    assert status == 1
    assert verdicts == {"gpu": "FAIL", "conformance": "FAIL", "tests": "FAIL", "bench": "PASS"}
    assert "every test was skipped" in output
    assert json.loads((out / "bench.json").read_text()) == ["--gpu", "--json"]


def test_different_answer_fails_the_run_and_later_steps_go_on(rigged, tmp_path):
    copy = rigged(
        test="assert os.environ['MTIER_TEST_FAKE_CUDA'] == '1'",
        bench="print(json.dumps(sys.argv[1:]))",
    )
    record = copy / "tests/conformance/answers/fake.txt"
    record.write_text(record.read_text().replace("own_peer = no", "own_peer = yes"))
    out = tmp_path / "out"
    status, verdicts, output = run(copy, out, "--fake")
    assert status == 1
    assert verdicts == {"conformance": "FAIL", "tests": "PASS", "bench": "PASS"}, output
    assert "+device.is_its_own_peer = no" in output
    assert json.loads((out / "bench.json").read_text()) == ["--quick", "--json"]


def test_step_that_hangs_is_stopped(rigged, tmp_path):
    copy = rigged(test="import time; time.sleep(600)", bench="print('{}')")
    script = copy / "run"
    script.write_text(re.sub(r"TESTS_LIMIT = \d+", "TESTS_LIMIT = 2", script.read_text()))
    status, verdicts, output = run(copy, tmp_path / "out", "--fake")
    assert status == 1
    assert verdicts == {"conformance": "PASS", "tests": "FAIL", "bench": "PASS"}, output
    assert "stopped after 2 s" in output
