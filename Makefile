PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# pyenv's interpreter of that version if there is one, since its shims hide all but the selected version from uv.
find_python = $(or $(shell PYENV_VERSION=$(1) pyenv which python$(1) 2>/dev/null),$(1))
OLDEST_PYTHON ?= $(call find_python,3.11)
NEWEST_PYTHON ?= $(call find_python,3.13)
# Ranks often wait for each other, so two tests run at a time.
PYTEST := -m pytest -q -n 2 --dist worksteal
# The parity, failure and checkpoint tests, which run a second time on the code path of CUDA.
SIMULATED := tests/test_parity.py tests/checkpoint tests/trainer/test_faults.py tests/trainer/test_injection.py \
	--ignore tests/checkpoint/test_buckets.py --ignore tests/checkpoint/test_commit.py
# What CI runs on the oldest and the newest stack.
SHORT := $(shell sed -n "s/^tests.*/'&'/p" tests/short_set.txt)

# Tests start many processes, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test test-all test-libraries test-oldest test-newest test-stacks install-oldest install-newest lint demo bench

test: $(VENV)/installed
	$(BIN)/python $(PYTEST) -m "not slow"

# Also the long sweeps, and a second pass on the code path of CUDA.
test-all: test
	$(BIN)/python $(PYTEST) -m slow
	LIGHTNING_SHARD_SIMULATE_ACCELERATOR=1 $(BIN)/python $(PYTEST) $(SIMULATED)

# Other libraries' models, sharded, against plain DDP.
test-libraries: .venv-libraries/installed
	.venv-libraries/bin/python -m pytest -q tests/libraries

# The suite on the lowest versions that pyproject.toml allows, and on the newest releases. Each takes several GB.
test-oldest: install-oldest
	.venv-oldest/bin/python $(PYTEST)

test-newest: install-newest
	.venv-newest/bin/python $(PYTEST)

test-stacks: install-oldest install-newest
	.venv-oldest/bin/python $(PYTEST) $(SHORT)
	.venv-newest/bin/python $(PYTEST) $(SHORT)

install-oldest: .venv-uv/bin/uv
	$< venv --quiet --allow-existing --python $(OLDEST_PYTHON) .venv-oldest
	$< pip install --quiet --python .venv-oldest --exact --upgrade --resolution lowest-direct \
		--editable ".[examples,dev]" "fbgemm-gpu-cpu==1.6.*" "numba==0.61.*"

install-newest: .venv-uv/bin/uv
	$< venv --quiet --allow-existing --python $(NEWEST_PYTHON) .venv-newest
	$< pip install --quiet --python .venv-newest --exact --upgrade --editable ".[examples,dev]"

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

demo: $(VENV)/installed
	$(BIN)/python examples/movielens.py

# `make bench ONLY="steps scaling"` runs some of the benchmarks.
bench: $(VENV)/peers
	$(BIN)/python -m benchmarks $(ONLY)

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet torch==2.13.0 --editable ".[cpu,examples,dev]"
	touch $@

# TorchRec pins an old torchmetrics and the CUDA fbgemm, so it comes without its dependencies.
$(VENV)/peers: $(VENV)/installed
	$(BIN)/python -m pip install --quiet tensordict pyre-extensions iopath tqdm
	$(BIN)/python -m pip install --quiet --no-deps torchrec==1.8.0
	touch $@

.venv-libraries/installed: pyproject.toml $(wildcard tests/libraries/requirements*.txt)
	$(PYTHON) -m venv .venv-libraries
	.venv-libraries/bin/python -m pip install --quiet --no-warn-conflicts torch==2.13.0 --editable ".[cpu,dev]" \
		--requirement tests/libraries/requirements.txt
	.venv-libraries/bin/python -m pip install --quiet --no-deps --requirement tests/libraries/requirements-no-deps.txt
	touch $@

# pip cannot resolve to the lowest versions.
.venv-uv/bin/uv:
	$(PYTHON) -m venv .venv-uv
	.venv-uv/bin/python -m pip install --quiet uv
