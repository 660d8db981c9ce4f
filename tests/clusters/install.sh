#!/usr/bin/env bash
# Installs what the tests in this folder need, unless it is there: Debian's Slurm and systemd, which
# take root, and Kubernetes and XManager, which go into .tools. The argument "extra" adds Open MPI
# and MinIO.
set -euo pipefail
cd "$(dirname "$0")/../.."
tools=$PWD/.tools
PATH=$PATH:/usr/sbin

slurm() {
  hash slurmctld slurmd sbatch munged ip openssl systemctl pkill 2>/dev/null && return
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
    slurmctld slurmd slurm-client munge iproute2 openssl systemd procps
}

kubernetes() {
  [[ -e $tools/kubernetes/installed ]] && return
  command -v micromamba >/dev/null || { echo "Put micromamba on PATH: it installs Kubernetes." >&2; exit 1; }
  micromamba create --quiet --yes --prefix "$tools/kubernetes" --override-channels --channel conda-forge \
    kubernetes-server=1.34 kubernetes-client=1.34 etcd
  touch "$tools/kubernetes/installed"
}

# In a venv of its own, since it pins protobuf.
xmanager() {
  [[ -e $tools/xmanager/installed ]] && return
  "${PYTHON:-python3}" -m venv "$tools/xmanager"
  "$tools/xmanager/bin/pip" install --quiet xmanager==0.8.5.post1
  touch "$tools/xmanager/installed"
}

openmpi() {
  [[ -e $tools/openmpi/installed ]] && return
  micromamba create --quiet --yes --prefix "$tools/openmpi" --override-channels --channel conda-forge openmpi=5.0
  touch "$tools/openmpi/installed"
}

if [[ ${1:-} == extra ]]; then
  openmpi
  tests/storage/install.sh
fi

jobs=()
for tool in slurm kubernetes xmanager; do
  $tool &
  jobs+=($!)
done
status=0
for job in "${jobs[@]}"; do wait "$job" || status=1; done
exit $status
