PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
NCCL_VENV ?= .venv-nccl
NCCL_TORCH ?= -r requirements-nccl.txt
# The last torch in which "nccl" is ProcessGroupNCCL.
OLD_NCCL := NCCL_VENV=.venv-nccl-old NCCL_TORCH=torch==2.14.1
BIN := $(abspath $(VENV))/bin
YOUR_PATH := $(PATH)
export PATH := $(BIN):$(PATH)

.PHONY: demo test test-all test-nccl test-nccl-on-one-torch test-gpu test-gpu-on-gloo lint docs bench bench-frameworks bench-recovery bench-scale bench-slow chaos differential cpython frameworks e2e e2e-slurm

$(VENV)/.ready: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet '$(TORCH)' -r requirements-dev.txt -e .
	touch $@

# On the CPU, so that it works the same with no GPU, one, or many.
demo: $(VENV)/.ready
	rm -f checkpoints/demo.pt
	CUDA_VISIBLE_DEVICES=-1 $(BIN)/ptlaunch --nproc-per-node 2 -- python examples/train.py --checkpoint checkpoints/demo.pt

test: $(VENV)/.ready
	$(BIN)/pytest -q -n 6 --dist worksteal --part quick $(ARGS)

test-all: $(VENV)/.ready
	$(BIN)/pytest -q -n 6 --dist worksteal $(ARGS)

# A CUDA build of torch, about 5.5 GB, on the simulator. It needs g++, and no GPU.
$(NCCL_VENV)/.ready: pyproject.toml requirements-nccl.txt
	$(PYTHON) -m venv $(NCCL_VENV)
	$(NCCL_VENV)/bin/pip install --quiet $(NCCL_TORCH) numpy pytest pytest-xdist hypothesis dnslib -e .
	touch $@

$(NCCL_VENV)/sim/libcuda.so.1: $(NCCL_VENV)/.ready $(wildcard tests/nccl/simulator/*.cpp tests/nccl/simulator/*.h)
	tests/nccl/simulator/build $(NCCL_VENV)

test-nccl: test-nccl-on-one-torch
	$(MAKE) test-nccl-on-one-torch $(OLD_NCCL) SELECTED='not test_slow and not test_preload and not test_steps'

test-nccl-on-one-torch: $(NCCL_VENV)/sim/libcuda.so.1
	$(NCCL_VENV)/bin/pytest -q -n 6 --dist worksteal tests/nccl -k '$(SELECTED)' $(ARGS)

# On the Python that you have: it needs torch, pytest and an installed ptlaunch.
test-gpu: PATH := $(YOUR_PATH)
test-gpu:
	$(PYTHON) -m pytest -q --confcutdir tests/gpu tests/gpu $(ARGS)

test-gpu-on-gloo: $(VENV)/.ready
	$(BIN)/pytest -q --confcutdir tests/gpu tests/gpu --on-gloo $(ARGS)

lint: $(VENV)/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

docs: $(VENV)/.ready
	$(BIN)/python -m tests.reference

bench: $(VENV)/.ready
	$(BIN)/python -m benchmarks.startup $(ARGS)

bench-recovery: $(VENV)/.ready
	$(BIN)/python -m benchmarks.recovery $(ARGS)

bench-scale: $(VENV)/.ready
	$(BIN)/python -m benchmarks.scale $(ARGS)

bench-slow: $(VENV)/.ready
	$(BIN)/python -m benchmarks.slow $(ARGS)

chaos: $(VENV)/.ready
	$(BIN)/python -m benchmarks.chaos $(ARGS)

differential: $(VENV)/.ready
	$(BIN)/python -m benchmarks.differential $(ARGS)

cpython: $(VENV)/.ready
	$(BIN)/python -m benchmarks.cpython $(ARGS)

# In an environment of their own, since they are heavy and pull in more than the tests should see.
.venv-frameworks/.frameworks: pyproject.toml
	$(MAKE) VENV=.venv-frameworks .venv-frameworks/.ready
	.venv-frameworks/bin/pip install --quiet '$(TORCH)' transformers accelerate lightning uv deepspeed torchtune torchao==0.10.0
	touch $@

frameworks: .venv-frameworks/.frameworks
	.venv-frameworks/bin/python -m benchmarks.frameworks $(ARGS)

bench-frameworks: .venv-frameworks/.frameworks
	.venv-frameworks/bin/python -m benchmarks.framework_speed $(ARGS)

# These need a cluster of yours: see docs/testing.md.
e2e: $(VENV)/.ready
	$(BIN)/pytest e2e/test_kubernetes.py $(ARGS)

e2e-slurm: $(VENV)/.ready
	$(BIN)/pytest e2e/test_slurm.py $(ARGS)
