#!/usr/bin/env bash
# Installs MinIO in .tools, unless it is there. With "mounts", also Debian's FUSE tools.
set -euo pipefail
cd "$(dirname "$0")/../.."

if [[ ! -e .tools/minio/installed ]]; then
  command -v micromamba >/dev/null || { echo "Put micromamba on PATH: it installs MinIO." >&2; exit 1; }
  micromamba create --quiet --yes --prefix "$PWD/.tools/minio" --override-channels --channel conda-forge minio-server
  touch .tools/minio/installed
fi
if [[ ${1:-} == mounts ]] && ! hash rclone s3fs fusermount3 2>/dev/null; then
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends rclone s3fs fuse3
fi
