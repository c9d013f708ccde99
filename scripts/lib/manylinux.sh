# shellcheck shell=bash disable=SC2154
# The wheel for glibc 2.28, built with conda-forge's compiler and libraries, in build-wheel/.

glibc=2.28
toolchain=$root/build-wheel/toolchain
conda_platform=linux-$(uname -m | sed s/x86_//)
# gRPC, protobuf, fmt and spdlog are of the versions that Debian 12 has, which the tests run on.
conda_packages=(
  "gxx_$conda_platform=13" "sysroot_$conda_platform=$glibc" pip pkg-config python=3.12
  cli11=2 fmt=9.1 gnutls=3.8 libgrpc=1.51.1 libnghttp2=1 libnuma=2 libprotobuf=3.21.12
  libsystemd0=257 libunistring=0.9 nlohmann_json=3 prometheus-cpp=1.3 spdlog=1.11 tomlplusplus=3
  xxhash=0.8
)
# The oldest whose headers will do, so that the plug-in suits whichever a machine has.
conda_ucx=ucx=1.13.1

require_micromamba() {
  # Its installer defines a shell function and this variable, and may leave PATH as it is.
  micromamba=$(command -v "${MAMBA_EXE:-micromamba}") ||
    die "the wheel is built with micromamba, which is not on PATH. It is one file, and needs no root:
  https://mamba.readthedocs.io/en/latest/installation/micromamba-installation.html
The Debian packages need no micromamba. For those alone, run: scripts/package debs"
}

# from_conda_forge create|install PREFIX PACKAGE...
from_conda_forge() {
  CONDA_OVERRIDE_GLIBC=$glibc "$micromamba" "$1" --quiet --yes --prefix "$2" \
    --override-channels --channel conda-forge "${@:3}"
}

in_toolchain() { "$micromamba" run --prefix "$toolchain" "$@"; }

# libsystemd0 has no headers. The machine's serve, since systemd only ever adds to them.
add_systemd_headers() {
  cp -r "$(pkg-config --variable=includedir libsystemd)/systemd" "$toolchain/include"
  ln -s libsystemd.so.0 "$toolchain/lib/libsystemd.so"
  printf '%s\n' 'Name: systemd' 'Description:' 'Version: 257' "Libs: -L$toolchain/lib -lsystemd" \
    >"$toolchain/lib/pkgconfig/libsystemd.pc"
}

create_toolchain() {
  local pins=(scripts/requirements/{cuda-headers,wheel}.txt) wanted
  wanted=$(echo "$toolchain" "${conda_packages[@]}" "$conda_ucx" && cat "${pins[@]}")
  [[ $(cat "$toolchain/finished" 2>/dev/null) != "$wanted" ]] || return 0

  say "Installing a compiler and libraries for glibc $glibc"
  rm -rf "$toolchain"
  from_conda_forge create "$toolchain" "${conda_packages[@]}"
  from_conda_forge install "$toolchain" --no-deps "$conda_ucx" # it would bring a CUDA toolkit
  add_systemd_headers
  in_toolchain python -m pip install --quiet --root-user-action=ignore "${pins[@]/#/--requirement=}"
  echo "$wanted" >"$toolchain/finished"
}

# Sets wheel to the file that it writes in dist/.
build_wheel() {
  local settings=(
    build-dir=build-wheel/build cmake.define.CMAKE_CXX_COMPILER_LAUNCHER=ccache
    "cmake.define.MTIER_CUDA_INCLUDE_DIR=$toolchain/lib/python3.12/site-packages/nvidia/cu13/include"
  )
  rm -rf build-wheel/{build,built} dist/mtier-*-manylinux*
  CCACHE_BASEDIR=$root in_toolchain python -m pip wheel --no-deps --wheel-dir build-wheel/built \
    "${settings[@]/#/--config-settings=}" .
  # auditwheel gives the tag, or fails. It is told that the plug-in uses the machine's UCX.
  in_toolchain auditwheel repair --only-plat --plat "manylinux_${glibc/./_}_$(uname -m)" \
    --exclude 'libuc[mpst].so.0' --wheel-dir dist build-wheel/built/*.whl
  # shellcheck disable=SC2034
  wheel=$(echo dist/mtier-*-manylinux*.whl)
}
