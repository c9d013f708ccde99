# shellcheck shell=bash
# What every script starts with. It leaves the caller in the repository root.
set -euo pipefail

CDPATH='' cd -P -- "$(dirname -- "${BASH_SOURCE[0]}")/../.."
root=$PWD
# shellcheck disable=SC2034
python=$root/.venv/bin/python

say() { printf '==> %s\n' "$*" >&2; }

die() {
  printf 'error: %s\n' "$*" >&2
  exit 1
}

# Prints the comment at the top of a script, given by its path from the root.
usage() { sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$1"; }

failed_stages=()

# stage NAME COMMAND...: a failure is kept for `finish`, so that one run shows every problem.
stage() {
  local name=$1 start=$SECONDS status=0
  shift
  say "$name"
  "$@" || status=$?
  if ((status == 0)); then
    say "$name: ok, $((SECONDS - start)) s"
  else
    say "$name: FAILED with status $status, $((SECONDS - start)) s"
    failed_stages+=("$name")
  fi
}

finish() {
  ((${#failed_stages[@]} == 0)) || die "these stages failed:$(printf ' [%s]' "${failed_stages[@]}")"
}
