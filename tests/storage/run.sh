#!/usr/bin/env bash
# run.sh PYTHON [PYTEST ARGUMENTS]: runs the tests that need MinIO or FUSE, as root, in namespaces
# of their own. The network is loopback only, and no server or mount outlives the tests.
set -euo pipefail
cd "$(dirname "$0")/../.."
PATH=$PATH:/usr/sbin
[[ $EUID == 0 ]] || { echo "The storage tests mount file systems, which takes root." >&2; exit 1; }
[[ $$ == 1 ]] || exec unshare --net --mount-proc --pid --kill-child tests/storage/run.sh "$@"

ip link set lo up
"$1" -m pytest -m "storage and not extra" tests/storage "${@:2}"
