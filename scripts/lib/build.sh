# shellcheck shell=bash disable=SC2154
# The CMake build in build/.

# Present only while the last build stands finished.
built=build/setup-finished

has_cuda_13() {
  [[ -e $1/cudaTypedefs.h ]] && grep -Eqs '^#define CUDA_VERSION (1[3-9]|[2-9].)...$' "$1/cuda.h"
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
    die "$cuda_headers lacks the headers of CUDA 13. Name their directory in MTIER_CUDA_INCLUDE_DIR"
}

cached() { sed -n "s/^$1:[A-Z]*=//p" build/CMakeCache.txt 2>/dev/null || :; }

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
