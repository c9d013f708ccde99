# shellcheck shell=bash
# The system packages, by the names that Debian 12 and Ubuntu 24.04 give them.

# shellcheck disable=SC2034
build_packages=(
  ccache cmake g++ ninja-build pkgconf python3-dev python3-venv
  libcli11-dev libgnutls28-dev libgrpc++-dev libnghttp2-dev libnuma-dev libprotobuf-dev
  libspdlog-dev libsystemd-dev libtomlplusplus-dev libucx-dev libunistring-dev libxxhash-dev
  nlohmann-json3-dev prometheus-cpp-dev protobuf-compiler protobuf-compiler-grpc
)
packaging_packages=(dpkg-dev)
# shellcheck disable=SC2034
test_packages=(
  "${packaging_packages[@]}"
  libbenchmark-dev libgmock-dev libgtest-dev
  clang-format clang-tidy e2fsprogs fio git iperf3 iproute2 patchelf shellcheck strace
  systemd ucx-utils util-linux util-linux-extra
  fish groff-base tmux zsh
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

# Where it is offered, since the default one takes four times as long.
install_newer_clang_tidy() {
  if command -v apt-cache >/dev/null && apt-cache show clang-tidy-22 >/dev/null 2>&1; then
    install_packages clang-tidy-22
  fi
}

# Debian's is in the package of the Prometheus server, which installing would start.
unpack_promtool() {
  [[ ! -x .venv/bin/promtool ]] && command -v dpkg-deb >/dev/null || return 0
  say "Unpacking promtool"
  local scratch package=prometheus
  ! apt-cache show promtool >/dev/null 2>&1 || package=promtool
  scratch=$(mktemp -d)
  (cd "$scratch" && { apt-get -qq download "$package" || { apt-get -q update && apt-get -qq download "$package"; }; }) ||
    die "cannot download $package, for its promtool. Run apt-get update as root, and try again"
  dpkg-deb --fsys-tarfile "$scratch"/*.deb | tar -x -C "$scratch" ./usr/bin/promtool
  mv "$scratch/usr/bin/promtool" .venv/bin/
  rm -r "$scratch"
}
