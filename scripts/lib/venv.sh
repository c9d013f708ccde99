# shellcheck shell=bash disable=SC2154
# The virtual environment in .venv, and the pinned packages in it.

# A venv's scripts hold its absolute path, and its interpreter may have been upgraded or removed.
venv_is_usable() {
  [[ ! -e .venv/location || $(<.venv/location) == "$root" ]] &&
    [[ ! -e .venv/creating ]] &&
    "$python" -I -c 'import pip' 2>/dev/null
}

create_venv() {
  if ! venv_is_usable; then
    # The system's Python suits the system's libstdc++, which libmtier needs; conda's may not.
    local base=${PYTHON:-/usr/bin/python3}
    "$base" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
      die "the pinned packages need Python 3.11 or later, and $base is not. Name one in PYTHON"
    say "Creating .venv"
    rm -rf .venv
    mkdir .venv
    touch .venv/creating
    "$base" -m venv .venv
    rm .venv/creating
  fi
  [[ -e .venv/location ]] || printf '%s\n' "$root" >.venv/location
  site_packages=$("$python" -I -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
  printf '%s\n' "$root/python_client" >"$site_packages/mtier.pth"
  cp python_client/mtier_startup.pth "$site_packages"
}

# Looks for each pin's metadata, since asking pip takes seconds.
pins_are_met() {
  local pin name
  while read -r pin; do
    name=${pin%==*}
    [[ $pin != *==* || -d $site_packages/${name//-/_}-${pin#*==}.dist-info ]] || return 1
  done <"$1"
}

pip_pid=

# start_pip NAME: starts to install scripts/requirements/NAME.txt, unless it is there.
start_pip() {
  pip_list=scripts/requirements/$1.txt
  pip_marker=.venv/installing-$1
  local flags=(--quiet --no-input --disable-pip-version-check)
  if [[ -e $pip_marker ]]; then
    # An interrupted pip leaves packages that look installed and lack files.
    flags+=(--ignore-installed)
  elif pins_are_met "$pip_list"; then
    return 0
  fi
  say "Installing $(grep -v '^#' "$pip_list" | xargs)"
  touch "$pip_marker"
  "$python" -m pip install "${flags[@]}" --requirement "$pip_list" &
  pip_pid=$!
}

wait_for_pip() {
  [[ -n $pip_pid ]] || return 0
  local status=0
  wait "$pip_pid" || status=$?
  pip_pid=
  ((status == 0)) || die "pip cannot install $pip_list. Mend what it reports, and try again"
  rm "$pip_marker"
}

# For the EXIT trap: a background job does not see Ctrl-C.
stop_pip() {
  [[ -z $pip_pid ]] || kill "$pip_pid" 2>/dev/null || :
}

install_requirements() {
  start_pip "$1"
  wait_for_pip
}
