#!/bin/sh
# under_systemd.sh CGROUP RUN SYSTEMD UNITS: runs a systemd that sees RUN as /run, CGROUP as the
# whole tree, and the "system" or "user" units of /run/prefix. Killing this process ends them all.
set -eu

if [ "$1" != inside ]; then
  echo $$ >"$1/cgroup.procs"
  exec unshare --mount --cgroup --pid --mount-proc --kill-child sh "$0" inside "$2" "$3" "$4"
fi

mount --bind "$2" /run
mount -t cgroup2 cgroup2 /sys/fs/cgroup
mkdir -p /run/systemd/system /run/root/etc
SYSTEMD_LOG_LEVEL=warning systemd-sysusers --root=/run/root --inline 'u root 0'
SYSTEMD_LOG_LEVEL=warning systemd-sysusers --root=/run/root - </run/prefix/lib/sysusers.d/mtier.conf
mount --bind /run/root/etc/passwd /etc/passwd
mount --bind /run/root/etc/group /etc/group

# The service's user must be able to write to the manager's notification socket.
umask 0
# shellcheck disable=SC2016  # for the inner shell, which keeps systemd from being process 1
exec env -i HOME=/run/root XDG_RUNTIME_DIR=/run LD_LIBRARY_PATH="${LD_LIBRARY_PATH:-}" \
  SYSTEMD_UNIT_PATH="/run/prefix/lib/systemd/$4:/run/units" \
  SYSTEMD_GENERATOR_PATH=/run/none SYSTEMD_ENVIRONMENT_GENERATOR_PATH=/run/none \
  sh -c '"$0" --user --unit=basic.target --log-target=console & wait' "$3"
