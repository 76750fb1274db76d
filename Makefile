PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: test lint demo bench

test: $(VENV)/installed
	$(BIN)/python -m pytest -q

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

demo: $(VENV)/installed
	$(BIN)/python examples/movielens.py

# `make bench ONLY="steps scaling"` runs some of the benchmarks.
bench: $(VENV)/peers
	$(BIN)/python -m tests.benchmarks $(ONLY)

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet torch==2.13.0 --editable ".[cpu,examples,dev]"
	touch $@

# TorchRec pins an old torchmetrics and the CUDA fbgemm, so it comes without its dependencies.
$(VENV)/peers: $(VENV)/installed
	$(BIN)/python -m pip install --quiet tensordict pyre-extensions iopath tqdm
	$(BIN)/python -m pip install --quiet --no-deps torchrec==1.8.0
	touch $@
