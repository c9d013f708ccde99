"""The wheel that pip builds from a git URL, installed far from the checkout.

scripts/test-package runs the same tests on the wheel that it names in MTIER_WHEEL.
"""

import os
import re
import shutil
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

import mtier
from tests.harness import BUILD, MIB, ROOT, on_fake_driver
from tests.packages.machine import Machine
from tests.packages.support import PYTHON, THROUGH_AN_AGENT, TRAIN, UNEDITED, attempt, run

# With an empty ccache, the first test compiles everything.
pytestmark = [pytest.mark.timeout(1800), pytest.mark.xdist_group("wheel")]

RUNTIME = re.compile(r"(lib(c|m|dl|rt|pthread|resolv|gcc_s)|ld-linux.*)\.so\.\d+")
UCX = re.compile(r"libuc[mpst]\.so\.\d+")


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The checkout as it is now, committed."""
    path = tmp_path_factory.mktemp("repository")
    listing = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listing.split("\0"):
        if (ROOT / name).is_file():
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, path / name)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    for command in (["init"], ["add", "."], [*identity, "commit", "--no-gpg-sign", "-m", "All"]):
        run("git", *command, cwd=path)
    return path


def pip_wheel(repository, place, *settings, **variables):
    command = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-cache-dir", "-w", place]
    command += [f"--config-settings={setting}" for setting in settings]
    return attempt(*command, f"git+{repository.as_uri()}", TMPDIR=str(place), **variables)


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    if given := os.environ.get("MTIER_WHEEL"):
        return Path(given)
    place = tmp_path_factory.mktemp("wheel")
    # With the flags of the build, in a directory as deep, every object comes from ccache.
    names = "CMAKE_CXX_COMPILER|CMAKE_CXX_COMPILER_LAUNCHER|MTIER_CUDA_INCLUDE_DIR|MTIER_WERROR"
    found = re.findall(rf"(?m)^({names}):\w+=(.*)", (BUILD / "CMakeCache.txt").read_text())
    settings = [f"cmake.define.{name}={value}" for name, value in found]
    cache = run("ccache", "--get-config", "cache_dir", XDG_CACHE_HOME=str(Path.home() / ".cache"))
    variables = {"CCACHE_BASEDIR": str(place), "CCACHE_DIR": cache.strip()}
    result = pip_wheel(repository, place, "build-dir=build", *settings, **variables)
    assert result.returncode == 0, result.stdout
    [built] = place.glob("*.whl")
    return built


@pytest.fixture(scope="module")
def venv(wheel, tmp_path_factory):
    """Never activated. It borrows PyTorch from the environment of the tests."""
    path = tmp_path_factory.mktemp("venv") / "a venv"
    run(PYTHON, "-m", "venv", "--without-pip", path)
    [site_packages] = path.glob("lib/*/site-packages")
    (site_packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    run(path / "bin/python", "-m", "pip", "install", "--no-index", wheel)
    return path


@pytest.fixture(scope="module")
def native(venv):
    [path] = venv.glob("lib/*/site-packages/mtier_native")
    return path


def test_one_small_wheel_serves_every_python(wheel, venv):
    assert wheel.name.startswith(f"mtier-{mtier.__version__}-cp310-abi3-")
    assert mtier.__version__ in run(venv / "bin/mtierd", "--version").split()
    assert wheel.stat().st_size < 20 * MIB
    assert {"mtier/py.typed", "xmem/py.typed"} <= set(zipfile.ZipFile(wheel).namelist())


def test_only_the_c_runtime_and_ucx_come_from_outside(native):
    binaries = [*native.glob("bin/*"), *native.glob("lib/*.so*")]
    own = {path.name for path in binaries if "-mtier-" not in path.name}
    plugins = {path.name for path in BUILD.glob("lib/libmtier_ucx.so")}
    libraries = {"libmtier.so.0", "libmtier_kernels.so.0", "mtier_python.abi3.so"}
    assert own == {"mtierd", "mtierctl", *libraries, *plugins}
    for binary in binaries:
        for name in run("patchelf", "--print-needed", binary).split():
            is_ucx = binary.name in plugins and UCX.fullmatch(name)
            assert (native / "lib" / name).exists() or RUNTIME.fullmatch(name) or is_ucx, binary


def test_no_other_library_can_stand_in_for_a_bundled_one_or_be_displaced_by_it(native):
    def symbols(binary, kind):
        listing = run("nm", "--dynamic", f"--{kind}-only", "--format=just-symbols", binary)
        return set(listing.split())

    libraries = list(native.glob("lib/*.so*"))
    used = set().union(*(symbols(library, "undefined") for library in libraries))
    of_the_machine = {name.partition("@")[0] for name in used if re.search("@(GLIBC|GCC)_", name)}
    assert "__cxa_throw.mtier" in {name.partition("@")[0] for name in used}
    for library in libraries:
        defined = {name.partition("@")[0] for name in symbols(library, "defined")}
        public = {name for name in defined - of_the_machine if not name.endswith(".mtier")}
        assert all(re.match("(?i)mtier_|PyInit_|ucm_", name) for name in public), library


def test_each_bundled_library_has_its_notice(native):
    listing = (native / "licenses/README").read_text()
    sources = dict(re.findall(r"(?m)^(\S+): (\S+?)=\S+$", listing))
    assert len(sources) > len(list(native.glob("lib/*-mtier-*"))), listing
    assert "no notice" not in listing
    assert {"CLI.hpp", "json.hpp", "toml.h"} < set(sources)
    assert all((native / f"licenses/{name}.txt").stat().st_size for name in sources.values())
    notices = "".join(path.read_text("latin-1") for path in native.glob("licenses/**/*.txt"))
    for name in re.findall(r"/usr/share/(common-licenses/(?:Apache-2.0|L?GPL-3))", notices):
        assert (native / "licenses" / name).exists()
    assert "GCC RUNTIME LIBRARY EXCEPTION" in notices


def test_it_has_gpu_support(venv, native):
    program = (
        "import ctypes, mtier; mtier.cuda.kernels.load_library();"
        "print([bank.kind for bank in mtier.banks()], open('/proc/self/maps').read())"
    )
    command = ["run", "--bank=kind=gpu,size=64MiB", "--", venv / "bin/python", "-c", program]
    output = run(venv / "bin/mtierctl", *command, **on_fake_driver())
    assert "['gpu']" in output
    assert f"{native}/lib/libmtier_kernels.so.0" in output


@pytest.mark.parametrize("prefix", [[], ["env", "PYTHONPATH="]], ids=["PYTHONPATH", "pth file"])
def test_fit_reaches_a_script_that_does_not_know_of_mtier(venv, prefix, tmp_path):
    ctl = venv / "bin/mtierctl"
    command = [ctl, "fit", "--", *prefix, venv / "bin/python", "-c", UNEDITED]
    bank = f"--bank=kind=disk,size=16MiB,path={tmp_path}"
    assert "fitted with" in run(ctl, "run", bank, "--", *command)


def test_a_command_inherits_no_ignored_signal_from_the_launcher(venv):
    show = ["grep", "SigIgn", "/proc/self/status"]
    launched = run(venv / "bin/mtierctl", "run", "--", *show)
    assert launched == run(BUILD / "bin/mtierctl", "run", "--", *show)


@pytest.mark.parametrize("order", ["ours(); theirs(); ours()", "theirs(); ours(); theirs()"])
def test_it_works_beside_grpcio_and_pyarrow_in_either_order(venv, order):
    program = f"""
import os

def ours():
    import torch, mtier, xmem
    with mtier.local_daemon("kind=host,size=16MiB"):
        assert xmem.offload(torch.arange(9)).prefetch().tolist() == list(range(9))

def theirs():
    import grpc, pyarrow.flight
    assert pyarrow.array([1, 2]).sum().as_py() == 3
    with grpc.insecure_channel("unix:" + os.environ["MTIER_SOCKET"]) as channel:
        assert channel.unary_unary("/grpc.health.v1.Health/Check")(b"") == b"\\x08\\x01"

{order}
print("both work")
"""
    command = ["run", "--bank=kind=host,size=16MiB", "--", venv / "bin/python", "-c", program]
    assert "both work" in run(venv / "bin/mtierctl", *command)


def through_an_agent(venv, place, *arguments):
    return run(venv / "bin/python", "-c", THROUGH_AN_AGENT, *arguments, cwd=place)


def test_a_tensor_crosses_an_encrypted_connection(venv, tmp_path):
    assert "came back, with\n" in through_an_agent(venv, tmp_path, "tcp")


@pytest.mark.skipif(not (BUILD / "lib/libmtier_ucx.so").exists(), reason="needs UCX")
def test_the_plug_in_uses_the_machines_ucx_and_its_errors_are_caught(venv, tmp_path):
    assert re.search("came back, with /usr/.*libucp", through_an_agent(venv, tmp_path, "ucx"))
    output = through_an_agent(venv, tmp_path, "ucx", "UCX_TLS=none")
    assert re.search("caught: .*cannot use UCX: it does not start on lo", output)


def test_a_user_trains_on_a_machine_with_no_compiler_cuda_or_libraries(wheel, tmp_path):
    with Machine(tmp_path) as machine:
        (machine.mnt / "train.py").write_text(TRAIN)
        machine.run(
            "rm /usr/bin/cc /usr/bin/c++ /usr/bin/*gcc* /usr/bin/*g++*;"
            "for name in grpc gpr absl proto nghttp2 fmt spdlog toml prometheus ucp ucs;"
            "do rm -f /usr/lib/*/lib$name*.so*; done;"
            "for cuda in /usr/local/cuda*/; do [ ! -d $cuda ] || mount -t tmpfs none $cuda; done"
        )
        machine.install_wheel(wheel, PYTHON, user="nobody")
        output = machine.run(". venv/bin/activate; mtierctl run -- python train.py", user="nobody")
        assert re.search("trained with /mnt/venv/.*/mtier_native/lib/libmtier.so.0", output)

        # mtier.fit finds the wheel's mtierctl, which is not on PATH.
        fit = "import torch, mtier; mtier.fit(torch.nn.Linear(1, 1)); print(mtier.banks())"
        assert "'host'" in machine.run(f"venv/bin/python -c '{fit}'", user="nobody")

        # With no UCX the plug-in counts as absent, so that "auto" does not choose it.
        output = machine.run(
            "umask 077; echo a token that is long enough >token; ! venv/bin/mtierd --check "
            "--bank kind=dpu,address=127.0.0.1,token_file=token,encrypt=false,transport=ucx",
            user="nobody",
        )
        assert re.search("UCX.* not installed", output)


def test_a_build_takes_nvidias_headers_and_names_the_packages_that_it_lacks(repository, tmp_path):
    build = tmp_path / "build"
    result = pip_wheel(repository, tmp_path, f"build-dir={build}", PKG_CONFIG_LIBDIR="/none")
    assert result.returncode != 0
    cache = (build / "CMakeCache.txt").read_text()
    assert re.search(r"MTIER_CUDA_INCLUDE_DIR:PATH=.*/nvidia/cu13/include\n", cache)

    named = set(re.search("apt-get install (.*)", result.stdout)[1].split())
    script = 'source scripts/lib/packages.sh; echo "${build_packages[@]}"'
    # pip brings CMake and Ninja itself.
    needless = {"ccache", "cmake", "ninja-build", "python3-venv"}
    assert named == set(run("bash", "-c", script, cwd=ROOT).split()) - needless
