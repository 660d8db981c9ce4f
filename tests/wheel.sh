#!/usr/bin/env bash
# Installs the package as a user would, away from the checkout, and runs the main job.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH

"${PYTHON:-python3}" -m venv venv
pip=(venv/bin/pip install --quiet --constraint "$root/requirements-dev.txt")
cp -r "$root/examples/mnist" .
drill() {
    venv/bin/python -c 'import importlib.resources as r; assert (r.files("resilient") / "py.typed").is_file()'
    venv/bin/resilient drill --steps 40 --count 2 --keep "$1" mnist/train.py
    venv/bin/resilient report "$1"/*/interrupted/run
}

# With its dependencies, which shows that pyproject.toml names them all.
"${pip[@]}" "$(ls -t "$root"/dist/resilient_training-*.whl | head -n 1)"
"${pip[@]}" --no-deps mlxtend
drill from-wheel

"${pip[@]}" --no-deps --force-reinstall "git+file://$root"
drill from-git
