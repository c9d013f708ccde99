#!/bin/sh
# machine.sh PLACE CHECKOUT SITE_PACKAGES SYSTEM [CGROUP]: a throw-away copy of the root directory
# SYSTEM, with no network and no CHECKOUT. It sees PLACE/mnt as /mnt, and SITE_PACKAGES as
# /opt/site-packages. Given a CGROUP, it runs a systemd. It prints a line when it is ready, and ends
# with its standard input.
set -eu

if [ "$1" != inside ]; then
  [ -z "${5:-}" ] || echo $$ >"$5/cgroup.procs"
  exec unshare --mount --cgroup --pid --net --kill-child sh "$0" inside "$@"
fi
checkout=$3 site_packages=$4 system=$5 cgroup=${6:-}

cd "$2"
mkdir layers cache
mount -t tmpfs tmpfs layers
mkdir layers/upper layers/work layers/root
mount -t overlay overlay -o "lowerdir=$system,upperdir=layers/upper,workdir=layers/work" layers/root
root=layers/root
[ ! -d "$root$checkout" ] || mount -t tmpfs tmpfs "$root$checkout"
mount -t proc proc $root/proc
mount -t sysfs -o ro sysfs $root/sys
mount --rbind /dev $root/dev
mount -t tmpfs -o mode=755 tmpfs $root/run
mount -t tmpfs tmpfs $root/tmp
mount --bind mnt $root/mnt
# Disk banks need a real file system.
mount --bind cache $root/var/cache
mkdir -p $root/opt/site-packages
mount --bind -o ro "$site_packages" $root/opt/site-packages
ip link set lo up
cd $root
pivot_root . .
umount -l .
cd /

# Container images forbid packages to start and stop services.
rm -f /usr/sbin/policy-rc.d
if [ -n "$cgroup" ]; then
  mount -t cgroup2 cgroup2 /sys/fs/cgroup
  # The machine's own units would set up the kernel, which is not a copy.
  rm -rf /usr/lib/systemd/system /etc/systemd/system
  mkdir -p /usr/lib/systemd/system /etc/systemd/system /run/systemd/system
  echo '[Unit]' >/etc/systemd/system/basic.target
  # A user's manager, but where the system's would be, and with a socket that services may write to.
  umask 0
  env -i HOME=/run XDG_RUNTIME_DIR=/run \
    SYSTEMD_UNIT_PATH=/etc/systemd/system:/usr/local/lib/systemd/system:/usr/lib/systemd/system \
    SYSTEMD_GENERATOR_PATH=/run/none SYSTEMD_ENVIRONMENT_GENERATOR_PATH=/run/none \
    /usr/lib/systemd/systemd --user --unit=basic.target --log-target=console >&2 &
fi
echo ready
read -r _ || :
