#!/bin/sh
# Makes a throw-away machine a cluster of one node. It runs there, in /mnt, beside the packages.
set -eu

dpkg --install ./*.deb
# Private disk banks go under the homes, and only /var/cache is on a real drive.
mkdir /var/cache/home
mount --bind /var/cache/home /home
useradd --create-home --groups mtier alice
useradd --create-home --groups mtier bob
useradd --create-home outsider

printf '%s\n' CgroupPlugin=cgroup/v1 ConstrainRAMSpace=yes ConstrainSwapSpace=yes \
  >/etc/slurm/cgroup.conf
# Slurm resolves no name on a machine whose only address is 127.0.0.1.
ip address add 127.0.0.2/8 dev lo

# systemd keeps cgroup2, which has no controllers here. slurmd and its jobs see version 1.
mkdir -p /etc/systemd/system/slurmd.service.d
cat >/etc/systemd/system/slurmd.service.d/cgroups.conf <<'END'
[Service]
ExecStart=
ExecStart=unshare --mount sh -ec 'mount -t tmpfs tmpfs /sys/fs/cgroup; \
  for c in memory freezer; do mount --mkdir -t cgroup -o $$c cgroup /sys/fs/cgroup/$$c; done; \
  exec slurmd -D -N node'
END
systemctl daemon-reload
systemctl restart munge
