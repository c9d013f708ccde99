"""The bundle for a GPU machine is small, needs nothing but glibc, and runs wherever it lands."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness import BUILD, MIB, ROOT, SIM_GPU

pytestmark = pytest.mark.xdist_group("bundle")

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

    def rig(*, test="pass", bench=""):
        copy = shutil.copytree(bundle, tmp_path / "rigged", symlinks=True)
        for directory in ("tests/python", "tests/training", "bench"):
            shutil.rmtree(copy / directory)
            (copy / directory).mkdir()
        (copy / "tests/python/test_one.py").write_text(
            f"import pytest\n@pytest.mark.gpu\ndef test_one():\n    {test}\n"
        )
        (copy / "bench/__main__.py").write_text(f"import os, sys, time\n{bench}\n")
        return copy

    return rig


def bare_environment():
    return {
        "PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin",
        "HOME": os.environ.get("HOME", "/"),
        "MTIER_BUILD_DIR": str(BUILD),
    }


def run(bundle, out, *flags, under=(), **variables):
    """Returns the exit status, each step's verdict, and all that is needed to explain them."""
    result = subprocess.run(
        [*under, bundle / "run", *flags, out.name],
        cwd=out.parent,
        env={**bare_environment(), **variables},
        capture_output=True,
        text=True,
        timeout=NINE_MINUTES,
        check=False,
    )
    files = list(out.iterdir())
    assert len(files) <= 16
    assert all(path.is_file() for path in files)
    lines = re.findall(r"^(PASS|FAIL|MISS) (\w+)", (out / "summary.txt").read_text(), re.MULTILINE)
    logs = "".join(path.read_text() for path in files if path.suffix == ".log")
    verdicts = {step: verdict for verdict, step in lines}
    return result.returncode, verdicts, result.stdout + result.stderr + logs


def test_bundle_and_repository_fit_in_64_mib(tarball):
    listing = subprocess.check_output(["git", "ls-files", "-z"], cwd=ROOT, text=True)
    files = [ROOT / name for name in listing.split("\0")]
    repository = sum(path.stat().st_size for path in files if path.is_file())
    assert tarball.stat().st_size + repository < 64 * MIB


def test_only_glibc_comes_from_outside(bundle):
    binaries = [path for name in ("bin", "lib") for path in (bundle / name).iterdir()]
    benchmarks = {path.name for path in BUILD.glob("bin/bench_*")}
    plugins = {path.name for path in BUILD.glob("lib/libmtier_ucx.so")}
    expected = {"mtierd", "mtierctl", "cuda_conformance", "libmtier.so", *benchmarks, *plugins}
    assert expected <= {path.name for path in binaries}
    for binary in filter(Path.is_file, binaries):
        listing = subprocess.check_output(["ldd", binary], env=bare_environment(), text=True)
        for name, place in re.findall(r"^\t(\S+) => (.*)$", listing, re.MULTILINE):
            assert GLIBC.fullmatch(name) or place.startswith(f"{bundle}/"), (binary, name, place)


def test_fake_driver_cannot_shadow_a_real_one(bundle):
    assert list(bundle.rglob("libcuda.so*")) == []


def test_library_loads_beside_the_machines_own_libstdcxx(bundle):
    program = (
        "import ctypes, sys; ctypes.CDLL('libstdc++.so.6'); ctypes.CDLL(sys.argv[1]);"
        "print(open('/proc/self/maps').read())"
    )
    command = [sys.executable, "-c", program, bundle / "lib" / "libmtier.so"]
    maps = subprocess.check_output(command, env=bare_environment(), text=True)
    assert f"{bundle}/lib/libmtier.so" in maps
    assert f"{bundle}/lib/libstdc++" not in maps


def only(*steps):
    return [f"--only={step}" for step in steps]


@pytest.mark.parametrize(
    "step",
    [
        *("gpu", "conformance", "headline", "constants", "rates"),
        *(pytest.param(step, marks=pytest.mark.full) for step in ("training", "tests")),
    ],
)
def test_bundle_passes_on_the_simulated_gpu_and_says_so(bundle, tmp_path, step):
    """Each alone, since a step's share of the time is meant for a machine with nothing else on."""
    out = tmp_path / "out"
    status, verdicts, output = run(bundle, out, *only(step), under=[*SIM_GPU, "--"])
    assert (status, verdicts) == (0, {step: "PASS"}), output
    assert (out / "summary.txt").read_text().startswith("NOT A GPU RESULT")
    assert step != "conformance" or (out / "conformance.diff").read_text() == ""


def test_run_without_a_gpu_fails_rather_than_skips(rigged, tmp_path):
    copy = rigged(test="pytest.skip('no GPU')", bench="print('a figure')")
    status, verdicts, output = run(copy, tmp_path / "out", CUDA_VISIBLE_DEVICES="")
    assert status == 1
    assert list(verdicts.items()) == [
        *((step, "FAIL") for step in ("gpu", "conformance", "training")),
        *((step, "PASS") for step in ("headline", "constants", "rates")),
        ("tests", "FAIL"),
    ]
    assert "every test was skipped" in output


def test_different_answer_fails_the_run_and_later_steps_go_on(rigged, tmp_path):
    copy = rigged()
    record = copy / "tests/conformance/answers/fake.txt"
    record.write_text(record.read_text().replace("own_peer = no", "own_peer = yes"))
    flags = only("tests", "conformance")
    status, verdicts, output = run(copy, tmp_path / "out", *flags, under=[*SIM_GPU, "--"])
    assert (status, verdicts) == (1, {"conformance": "FAIL", "tests": "PASS"}), output
    assert "+device.is_its_own_peer = no" in output


def test_a_missed_target_is_no_pass(rigged, tmp_path):
    copy = rigged(bench="print('near  1.0  <= 2 met\\nfar  3.0  <= 2 MISSED')")
    status, verdicts, output = run(copy, tmp_path / "out", *only("headline"))
    assert (status, verdicts) == (1, {"headline": "MISS"})
    assert "s): far\n" in output


def test_step_that_hangs_is_stopped_and_its_figures_so_far_are_kept(rigged, tmp_path):
    copy, out = rigged(bench="print('a figure'); time.sleep(600)"), tmp_path / "out"
    script = copy / "run"
    script.write_text(re.sub(r'"headline": \d+', '"headline": 3', script.read_text()))
    status, verdicts, output = run(copy, out, *only("headline", "tests"))
    assert (status, verdicts) == (1, {"headline": "FAIL", "tests": "PASS"}), output
    assert re.search(r"  a figure\nFAIL headline .*stopped after 3 s", output)
    assert (out / "headline.txt").read_text() == "a figure\n"


def test_bundle_has_all_that_its_tests_import(bundle):
    ran = subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "pytest_timeout", "-qq", "--collect-only"],
        cwd=bundle,
        env={**bare_environment(), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert ran.returncode == 0, ran.stdout
    assert "tests/python/test_shares.py" in ran.stdout
