#!/bin/bash
# Makes a VM a host of a pool that trains MNIST. Edit the settings, and give this file as the
# start-up script of a managed instance group, or as the user data of an Auto Scaling group.
# See docs/spot-vms.md.
set -euo pipefail

# Settings. Quote them as in any shell script; they reach the launcher as they are.
pool='s3://my-bucket/pools/mnist-1' # serves one run, so take a new one for the next
directory='s3://my-bucket/runs/mnist'
user=trainer          # an account of the VM's image
folder=/opt/resilient # where the image has this repository, after make install
launch=(
  .venv/bin/resilient run "--pool=$pool" --min_hosts=2 --max_hosts=4 --total_workers=4
  examples/mnist/train.py "--directory=$directory"
)
environment=() # such as (AWS_REGION=eu-west-1)
cloud=none     # google or ec2: when the run has ended, the VM takes itself out of its group
group=mnist    # on Google, the group's name
location=--zone=us-central1-a # on Google, the group's --zone or --region
minutes_after_failure=60      # for which a VM stays after a failure, so that you can read its log
# End of the settings.

fail() { echo "startup.sh: $*" >&2; exit 1; }

[[ $cloud =~ ^(none|google|ec2)$ ]] || fail "cloud must be none, google or ec2, not '$cloud'."
[[ $minutes_after_failure =~ ^(0|[1-9][0-9]*)$ ]] || fail "minutes_after_failure must be a number."
[[ -d $folder ]] || fail "This VM has no folder '$folder'. Put the repository in its image."
uid=$(id -u -- "$user") || fail "This VM has no user '$user'. Add one to its image."

# In place of the shell, so that SIGTERM reaches the launcher itself.
train() {
  cd -- "$folder"
  exec env -- "${environment[@]}" "${launch[@]}"
}

# systemd says how the launcher ended. After a signal, the restart code, or 75 for trouble on this
# host alone, the run goes on.
ended() {
  [[ ${EXIT_CODE:-} == exited && $EXIT_STATUS != 143 && $EXIT_STATUS != 75 ]] || return 0
  echo "$EXIT_STATUS" >/run/resilient-pool.code
  systemctl start --no-block resilient-leave.service
}

# A group replaces a VM that powers off. These commands also make the group one smaller.
leave() {
  local code
  code=$(</run/resilient-pool.code)
  echo "The launcher ended with code $code."
  if [[ $cloud == none ]]; then
    echo "This VM stays, and costs money, until you delete its group."
    return
  fi
  ((code == 0)) || sleep $((60 * minutes_after_failure))
  if [[ $cloud == google ]]; then
    env -- "${environment[@]}" gcloud --quiet compute instance-groups managed delete-instances \
      "$group" "$location" "--instances=$(hostname --short)"
  else
    env -- "${environment[@]}" aws autoscaling terminate-instance-in-auto-scaling-group \
      "--instance-id=$(cloud-init query instance_id)" --should-decrement-desired-capacity
  fi
}

# The settings go into a script and never into a unit, where systemd would expand % and $.
program=/etc/resilient-pool
install -m 750 -g "$(id -g -- "$user")" /dev/null $program.new
{
  printf '#!/bin/bash\nset -euo pipefail\nPATH=$PATH:/snap/bin\n' # Ubuntu has gcloud there.
  declare -p folder launch environment cloud group location minutes_after_failure
  declare -f train ended leave
  echo '"$1"'
} >$program.new
mv $program.new $program

cat >/etc/systemd/system/resilient-pool.service <<UNIT
[Unit]
Description=A host of a training pool
# A shutdown stops units in the reverse order, so the network and mounts outlast the save.
Wants=network-online.target
After=network-online.target nss-lookup.target remote-fs.target

[Service]
User=$uid
ExecStart=$program train
ExecStopPost=+$program ended
# SIGTERM goes to the launcher alone, and the shutdown waits for it.
KillMode=mixed
TimeoutStopSec=120
# The launcher restarts a worker that ran out of memory.
OOMPolicy=continue
# A VM that outlives its notice, or whose launcher was killed, joins again. EC2's notice is 120 s.
SuccessExitStatus=143
Restart=on-abort
RestartForceExitStatus=143 75
RestartSec=150

[Install]
WantedBy=multi-user.target
UNIT

cat >/etc/systemd/system/resilient-leave.service <<UNIT
[Unit]
Description=Takes this VM out of its group, as the run has ended

[Service]
ExecStart=$program leave
Restart=on-failure
RestartSec=60
UNIT

systemctl daemon-reload
systemctl enable resilient-pool.service # EC2 runs this script at the first boot only.
systemctl start --no-block resilient-pool.service
