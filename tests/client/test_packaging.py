"""libmtier as another project gets it."""

import os
import re
import shlex
import subprocess

import pytest

from tests.harness import BUILD, ROOT

LIBRARY = BUILD / "lib" / "libmtier.so"
KERNELS = BUILD / "lib" / "libmtier_kernels.so"
INCLUDE = ROOT / "client" / "include"
STRICT = ["-Wall", "-Wextra", "-Wconversion", "-Wshadow", "-pedantic", "-Werror"]

PROGRAM = """
#include <mtier/mtier.h>
#include <stdio.h>

int main(void) {
  mtier_connect_options options = MTIER_CONNECT_OPTIONS_INIT;
  mtier_client* client;
  char sent[] = "round trip", received[sizeof sent];
  mtier_span span = {0, 0, sent, sizeof sent};
  if (mtier_connect(&options, &client) ||
      mtier_allocate(client, NULL, sizeof sent, NULL, &span.block, NULL) ||
      mtier_write(client, &span, 1, NULL, NULL)) return 1;
  span.pointer = received;
  if (mtier_read(client, &span, 1, NULL, NULL)) return 1;
  mtier_disconnect(client);
  return puts(received) < 0;
}
"""
PROJECT = """
cmake_minimum_required(VERSION 3.16)
project(outside C)
find_package(mtier 0.1 REQUIRED)
add_executable(outside main.c)
target_link_libraries(outside PRIVATE mtier::mtier)
"""


def run(*command, **env):
    result = subprocess.run(
        command, env={**os.environ, **env}, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    path = tmp_path_factory.mktemp("prefix")
    run("cmake", "--install", BUILD / "client", "--prefix", path)
    return path


@pytest.fixture
def socket(start_daemon):
    return start_daemon("kind=host,size=16MiB,reserve=0").socket


def declared(header):
    text = run("cc", "-E", "-P", f"-I{INCLUDE}", INCLUDE / "mtier" / header)
    return set(re.findall(r"\b(mtier_\w+)\(", text))


def exported(library):
    symbols = [line.split()[1:] for line in run("nm", "-D", "--defined-only", library).splitlines()]
    return {name.partition("@")[0] for kind, name in symbols if kind != "A"}


def test_the_exports_are_exactly_the_headers_functions():
    assert "mtier_connect" in exported(LIBRARY)
    assert exported(LIBRARY) == declared("allocator.h")
    assert exported(KERNELS) == declared("kernels.h") - declared("mtier.h")


def test_neither_grpc_nor_cuda_nor_the_kernels_are_linked():
    libraries = re.findall(r"^\t(\S+)", run("ldd", LIBRARY, KERNELS), re.MULTILINE)
    assert any("nghttp2" in name for name in libraries)
    assert [name for name in libraries if re.search("grpc|cuda|nvrtc|mtier", name)] == []


@pytest.mark.parametrize(
    ("compiler", "standard", "header"),
    [
        *(("cc", "c99", f"{name}.h") for name in ("mtier", "allocator", "kernels")),
        ("c++", "c++17", "mtier.hpp"),
    ],
)
def test_the_installed_header_compiles_alone(prefix, tmp_path, compiler, standard, header):
    source = tmp_path / "main.c"
    source.write_text(f"#include <mtier/{header}>\n")
    flags = [f"-std={standard}", *STRICT, "-fsyntax-only", f"-I{prefix}/include"]
    assert run(compiler, *flags, source) == ""


def test_an_outside_project_builds_through_find_package(prefix, tmp_path, socket):
    (tmp_path / "main.c").write_text(PROGRAM)
    (tmp_path / "CMakeLists.txt").write_text(PROJECT)
    build = tmp_path / "build"
    run("cmake", "-GNinja", "-S", tmp_path, "-B", build, f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", build)
    assert run(build / "outside", MTIER_SOCKET=socket) == "round trip\n"


def test_an_outside_project_builds_through_pkg_config(prefix, tmp_path, socket):
    source, program = tmp_path / "main.c", tmp_path / "outside"
    source.write_text(PROGRAM)
    [description] = prefix.rglob("mtier.pc")
    flags = run("pkg-config", "--cflags", "--libs", "mtier", PKG_CONFIG_PATH=description.parent)
    run("cc", "-std=c99", *STRICT, source, "-o", program, *shlex.split(flags))
    libraries = description.parent.parent
    assert run(program, MTIER_SOCKET=socket, LD_LIBRARY_PATH=libraries) == "round trip\n"
