# shellcheck shell=bash disable=SC2154
# The CMake build in build/.

# Present only while the last build stands finished.
built=build/setup-finished

# Tests wait much, so there are more workers than cores, and each computes on one thread.
# shellcheck disable=SC2034
pytest=(env OMP_NUM_THREADS=1 "$python" -m pytest --numprocesses "$(($(nproc --all) + 2))"
  --maxprocesses 8 --dist loadgroup)

has_cuda_13() {
  [[ -e $1/cudaTypedefs.h && -e $1/nvtx3/nvToolsExt.h ]] &&
    grep -Eqs '^#define CUDA_VERSION (1[3-9]|[2-9].)...$' "$1/cuda.h"
}

# Sets cuda_headers: those asked for, else a toolkit's, else those from PyTorch's wheels.
find_cuda_headers() {
  if [[ -n ${MTIER_CUDA_INCLUDE_DIR:-} ]]; then
    cuda_headers=$MTIER_CUDA_INCLUDE_DIR
  else
    local toolkit
    for toolkit in "${CUDA_HOME:-}" "${CUDA_PATH:-}" /usr/local/cuda /usr; do
      cuda_headers=$toolkit/include
      if [[ -n $toolkit ]] && has_cuda_13 "$cuda_headers"; then return; fi
    done
    install_requirements cuda-headers
    cuda_headers=$site_packages/nvidia/cu13/include
  fi
  has_cuda_13 "$cuda_headers" ||
    die "$cuda_headers lacks the headers of CUDA 13 and NVTX. Set MTIER_CUDA_INCLUDE_DIR to them"
}

cached() { sed -n "s/^$1:[A-Z]*=//p" build/CMakeCache.txt 2>/dev/null || :; }

# build_variant NAME SANITIZERS TARGETS [OPTION OF cmake]...: in build/NAME, once build/ is there.
# It is not optimised, which is quicker to build. It is configured afresh, or CMake would keep an
# earlier compiler.
build_variant() {
  local targets
  read -ra targets <<<"$3"
  cmake --fresh -S "$root" -B "$root/build/$1" -G Ninja --log-level=WARNING -DMTIER_TESTS=ON \
    -DCMAKE_BUILD_TYPE=Sanitized "-DMTIER_SANITIZE=$2" -DCMAKE_INSTALL_LIBDIR=lib \
    "-DMTIER_CUDA_INCLUDE_DIR=$(cached MTIER_CUDA_INCLUDE_DIR)" \
    -DCMAKE_{C,CXX}_COMPILER_LAUNCHER=ccache "${@:4}" &&
    CCACHE_BASEDIR=$root cmake --build "build/$1" --target "${targets[@]}"
}

# run_ctest BUILD COMMAND...: the command is ctest, with options or something to run it under.
run_ctest() {
  local status=0 nvrtc
  # The tests use PyTorch's NVRTC, so that they need no toolkit.
  for nvrtc in "$root"/.venv/lib/python*/site-packages/nvidia/*/lib/libnvrtc.so.*; do
    [[ ! -e $nvrtc ]] || export MTIER_NVRTC=${MTIER_NVRTC:-$nvrtc}
  done
  "${@:2}" --test-dir "$1" --output-on-failure --no-tests=error --timeout 1500 --parallel 2 ||
    status=$?
  # ctest lists the tests that it skipped, and only its log has their reasons.
  grep -hs -A1 ': Skipped$' "$1/Testing/Temporary/LastTest.log" || :
  return "$status"
}

# build TESTS WERROR, each ON or OFF.
build() {
  local tests=$1 werror=$2 flags=() stale=false setting
  if [[ $(cached CMAKE_HOME_DIRECTORY) != "$root" || $(cached CMAKE_GENERATOR) != Ninja ||
    ! -e build/build.ninja ]]; then
    flags=(--fresh)
    stale=true
  elif [[ -e $built ]]; then
    # What has built stays on, so that going from one script to another recompiles nothing.
    [[ $(cached MTIER_TESTS) != ON ]] || tests=ON
    [[ $(cached MTIER_WERROR) != ON ]] || werror=ON
  else
    stale=true
  fi
  for setting in "MTIER_TESTS=$tests" "MTIER_WERROR=$werror" MTIER_CUDA=ON \
    "MTIER_CUDA_INCLUDE_DIR=$cuda_headers" "CMAKE_INSTALL_PREFIX=$root/.venv" \
    "MTIER_SITE_PACKAGES=$site_packages" \
    CMAKE_INSTALL_LIBDIR=lib CMAKE_C_COMPILER_LAUNCHER=ccache CMAKE_CXX_COMPILER_LAUNCHER=ccache; do
    [[ $(cached "${setting%%=*}") == "${setting#*=}" ]] || stale=true
    flags+=("-D$setting")
  done

  rm -f "$built"
  if $stale; then
    say "Configuring build/, with MTIER_TESTS=$tests and MTIER_WERROR=$werror"
    cmake -S "$root" -B "$root/build" -G Ninja --log-level=WARNING "${flags[@]}"
  fi
  # With paths relative to the root, every clone shares ccache's entries.
  CCACHE_BASEDIR=$root cmake --build build
  cmake --install build --prefix "$root/.venv" >/dev/null
  touch "$built"
}

# Once PyTorch is installed.
build_sim_gpu() { CCACHE_BASEDIR=$root cmake --build build --target sim_gpu; }
