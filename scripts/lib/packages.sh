# shellcheck shell=bash
# The system packages, by the names that Debian 12 and Ubuntu 24.04 give them.

# shellcheck disable=SC2034
build_packages=(
  ccache cmake g++ ninja-build pkgconf python3-venv
  libcli11-dev libgrpc++-dev libnghttp2-dev libnuma-dev libprotobuf-dev libsodium-dev libspdlog-dev
  libsystemd-dev libtomlplusplus-dev libucx-dev libxxhash-dev nlohmann-json3-dev
  protobuf-compiler protobuf-compiler-grpc
)
# shellcheck disable=SC2034
test_packages=(
  libbenchmark-dev libgmock-dev libgtest-dev
  clang-format clang-tidy e2fsprogs fio git iperf3 iproute2 patchelf python3-dev shellcheck strace
  systemd ucx-utils util-linux util-linux-extra
)

install_packages() {
  if ! command -v dpkg-query >/dev/null; then
    say "This is not Debian or Ubuntu. Going on as if it had its own versions of: $*"
    return
  fi
  local known package missing=()
  known=$(dpkg-query --show --showformat '${db:Status-Status} ${Package}\n' "$@" 2>/dev/null) || :
  for package; do
    [[ $'\n'$known$'\n' == *$'\n'"installed $package"$'\n'* ]] || missing+=("$package")
  done
  ((${#missing[@]} > 0)) || return 0

  local remedy="Run this as root, then try again:
  apt-get update && apt-get install ${missing[*]}"
  local apt=(env DEBIAN_FRONTEND=noninteractive apt-get -q -o DPkg::Lock::Timeout=300)
  if (($(id -u) != 0)); then
    command -v sudo >/dev/null || die "system packages are missing, and there is no sudo. $remedy"
    apt=(sudo "${apt[@]}")
  fi
  say "Installing ${missing[*]}"
  # One broken third-party source fails the update, and need not stop the install.
  "${apt[@]}" update || :
  "${apt[@]}" install --yes --no-install-recommends "${missing[@]}" ||
    die "cannot install the missing system packages. $remedy"
}
