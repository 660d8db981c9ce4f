PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
READY = $(VENV)/installed
IN_PAIRS = --numprocesses 2 --dist worksteal
IMAGE ?= resilient-mnist
SQSH ?= mnist.sqsh
TENSORFLOW ?= tensorflow

# This machine may be a cloud's, and nothing here may ask its metadata server.
export RESILIENT_CLOUD = none

.PHONY: install demo demo-pool test test-long test-extra test-ordinary test-storage test-pools test-clusters test-wheel test-versions test-gpu simulate soak bench check wheel image sqsh

install: $(READY)

# The pins are complete, so nothing is resolved, and mlxtend comes without its large dependencies.
$(READY): requirements-dev.txt pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("The pinned development set needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-deps --requirement requirements-dev.txt
	$(BIN)/pip install --quiet --no-deps --editable .
	touch $@

demo: $(READY)
	$(BIN)/resilient drill --workers 2 --faults term --count 3 --keep runs examples/mnist/train.py

demo-pool: $(READY)
	$(BIN)/python examples/mnist/demo_pool.py

test: $(READY)
	$(BIN)/pytest $(IN_PAIRS) -m "not (long or extra or alone or clusters or storage or ordinary or versions or gpu)"

test-long: $(READY)
	$(BIN)/pytest $(IN_PAIRS) -m long
	$(BIN)/pytest -m alone

test-extra: $(READY)
	$(BIN)/pytest $(IN_PAIRS) -m "extra and not (clusters or storage)"

test-ordinary: $(READY)
	$(BIN)/pytest $(IN_PAIRS) -m ordinary

test-storage: $(READY)
	tests/storage/install.sh mounts
	tests/storage/run.sh $(BIN)/python

test-pools: $(READY)
	tests/storage/install.sh
	$(BIN)/pytest tests/storage/test_machines.py

test-clusters: $(READY)
	PYTHON=$(PYTHON) tests/clusters/install.sh
	tests/clusters/run.sh $(BIN)/python

test-versions: $(READY)
	tests/storage/install.sh
	tests/versions/run.sh $(BIN)/python $(SETS)

# Not in $(VENV): it needs the user's own TensorFlow, which has the libraries for their GPUs.
test-gpu:
	@$(PYTHON) tests/gpus.py
	$(PYTHON) -m pytest -rs -m gpu tests/test_replicas.py

simulate: $(READY)
	PYTHONPATH=tests $(BIN)/python -m simulator $(SIMULATE)

# In a network namespace of its own, so that it can cut the network.
soak: $(READY)
	tests/storage/install.sh
	unshare --net --map-root-user $(BIN)/python tests/soak.py $(SOAK)

# In one too, so that MinIO can reach nothing.
bench: $(READY)
	tests/storage/install.sh
	unshare --net --map-root-user $(BIN)/python benchmarks/run.py $(BENCH)

check: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

wheel: $(READY)
	$(BIN)/python -m build --wheel

test-wheel: wheel
	PYTHON=$(PYTHON) tests/wheel.sh

# The shell reads these, so that their values stay text.
image sqsh: export IMAGE := $(IMAGE)
image: export TENSORFLOW := $(TENSORFLOW)
sqsh: export SQSH := $(SQSH)

image:
	docker build --file examples/mnist/Dockerfile --build-arg TENSORFLOW --tag "$$IMAGE" .

sqsh: image
	enroot import --output "$$SQSH" "dockerd://$$IMAGE"
