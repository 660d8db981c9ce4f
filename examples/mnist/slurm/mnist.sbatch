#!/bin/bash
#SBATCH --job-name=mnist
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --time=4:00:00
#SBATCH --requeue
#SBATCH --open-mode=append

# Trains MNIST through preemptions and time limits. From the repository's root:
#
#   sbatch examples/mnist/slurm/mnist.sbatch DIRECTORY [FLAGS OF train.py]
#
# DIRECTORY must be on a file system that all nodes share. docs/slurm.md explains the variables
# PYTHON, MNIST_IMAGE and MNIST_MOUNTS.
set -euo pipefail

fail() { echo "mnist.sbatch: $*" >&2; exit 1; }

[[ ${1:--} != -* ]] || fail "Give the run directory first: sbatch mnist.sbatch DIRECTORY [FLAGS]"
[[ $1 != *://* ]] || fail "This script takes a folder. docs/slurm.md says how to use a bucket."
mkdir -p "$1"
directory=$(realpath "$1")
shift

# A worker that ends must not take down one that is still saving, whatever the site's defaults.
options=(--kill-on-bad-exit=0 --wait=0 --label)
if [[ -n ${MNIST_IMAGE:-} ]]; then
  [[ $directory != *[,:]* ]] || fail "Pyxis can't mount $directory. Choose a path without , or :"
  options+=(
    "--container-image=$MNIST_IMAGE"
    "--container-mounts=$directory:$directory${MNIST_MOUNTS:+,$MNIST_MOUNTS}"
    --container-workdir=/app
  )
  # Slurm before 23.02 doesn't set this, and the workers can't ask: the image has no squeue.
  : "${SLURM_JOB_END_TIME:=$(SLURM_TIME_FORMAT=%s squeue -h -j "$SLURM_JOB_ID" -o %e)}"
  [[ $SLURM_JOB_END_TIME == *[!0-9]* ]] || export SLURM_JOB_END_TIME
fi

# A folder with one of these marks is a save that was cut short.
newest_step() {
  find "$directory" -maxdepth 1 -name 'step-*' ! -exec test -e '{}/draft.json' -o -e '{}/pruned.json' ';' \
    -printf '%f\n' | cut -d. -f1 | sort | tail -n 1
}

# Slurm signals the workers itself. This shell only has to outlive their save.
trap : TERM
before=$(newest_step)
code=0
srun "${options[@]}" "${PYTHON:-python}" examples/mnist/train.py "--directory=$directory" "$@" || code=$?

# Above 128 is the restart code, or a worker that was killed. Any other failure is a bug.
job=$(scontrol show job "$SLURM_JOB_ID")
fruitless=$directory/.fruitless-$SLURM_JOB_ID
if ((code <= 128)) || [[ $job != *JobState=RUNNING* ]]; then
  rm -f "$fruitless"
  exit "$code"
fi

# A bug can kill a worker too, and would do so at every start. A preemption is not held against us.
if [[ $(newest_step) != "$before" ]]; then
  rm -f "$fruitless"
elif [[ $job != *PreemptTime=[0-9]* ]]; then
  echo "$code" >>"$fruitless"
  if (($(wc -l <"$fruitless") >= 3)); then
    rm "$fruitless"
    fail "3 starts in a row saved no new step, so the job is not requeued. The cause is above."
  fi
fi

# Without Incomplete, this would revive a job that was cancelled a moment ago.
echo "mnist.sbatch: the workers ended with code $code; requeueing."
scontrol requeue Incomplete "$SLURM_JOB_ID"
exit "$code"
