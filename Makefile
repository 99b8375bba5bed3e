PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)

.PHONY: demo test lint docs bench bench-recovery bench-scale chaos frameworks e2e e2e-slurm

$(VENV)/.ready: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet '$(TORCH)' -r requirements-dev.txt -e .
	touch $@

demo: $(VENV)/.ready
	rm -f checkpoints/demo.pt
	CUDA_VISIBLE_DEVICES=-1 $(BIN)/ptlaunch --nproc-per-node 2 -- python examples/train.py --checkpoint checkpoints/demo.pt

test: $(VENV)/.ready
	$(BIN)/pytest -q -n 3 --dist worksteal $(ARGS)

lint: $(VENV)/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports
