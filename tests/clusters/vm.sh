#!/usr/bin/env bash
# vm.sh FOLDER [SCRIPT]: plays a VM, which runs the start-up script once it has booted. SIGTERM shuts
# it down. It keeps its changes to /etc and its services' log in FOLDER, and has FOLDER/bin on its PATH.
#
# A user's systemd stands in for the system's: it treats a service the same, and starts nothing else.
set -euo pipefail
folder=$(realpath "$1")

await_last_job() { while kill -0 $! 2>/dev/null; do wait $! || true; done; }

if [[ $$ != 1 ]]; then # systemd needs a control group of its own, which is given no controllers.
  cgroup=$(findmnt --noheadings --first-only --types cgroup2 --output TARGET)
  cgroup=$(mktemp -d "$cgroup$(sed -n 's/^0:://p' /proc/self/cgroup)/resilient-vm-XXXXXX")
  trap 'find "$cgroup" -depth -type d -delete' EXIT
  (
    echo "$BASHPID" >"$cgroup/cgroup.procs"
    exec unshare --cgroup --uts --pid --mount-proc --kill-child "$0" "$@"
  ) &
  trap 'pkill -TERM --parent $!' TERM
  await_last_job
  exit
fi

units=$folder/.config/systemd/user
mkdir -p "$folder"/{etc,work,system,bin} "$units/service.d"
mount -t overlay overlay -o "lowerdir=/etc,upperdir=$folder/etc,workdir=$folder/work" /etc
mount --bind "$folder/system" /etc/systemd/system
mount -t tmpfs tmpfs /run
mount -t tmpfs tmpfs /sys/fs
mkdir -p /sys/fs/cgroup /run/systemd/system /run/user
mount -t cgroup2 none /sys/fs/cgroup
hostname "$(basename "$folder").example"

printf '#!/bin/sh\nexec %s --user "$@"\n' "$(command -v systemctl)" >"$folder/bin/systemctl"
chmod +x "$folder/bin/systemctl"
export PATH=$folder/bin:$PATH HOME=$folder XDG_CONFIG_HOME=$folder/.config XDG_RUNTIME_DIR=/run/user
export SYSTEMD_UNIT_PATH=$units:/etc/systemd/system
export SYSTEMD_GENERATOR_PATH=/run/none SYSTEMD_ENVIRONMENT_GENERATOR_PATH=/run/none
cp /lib/systemd/user/{exit.target,shutdown.target,systemd-exit.service} "$units"
echo '[Unit]' | tee "$units"/{basic,multi-user}.target >/dev/null
printf '[Service]\nStandardOutput=append:%s\nEnvironment=PATH=%s\nRestartSec=0\n' "$folder/log" "$PATH" \
  >"$units/service.d/test.conf"

/lib/systemd/systemd --user --unit=multi-user.target --log-target=console &
trap 'kill -TERM $!' TERM
until systemctl is-system-running --quiet 2>/dev/null; do kill -0 $!; sleep 0.05; done
[[ -z ${2:-} ]] || "$2"
await_last_job # What is still running then is killed, as by a power-off.
