# Every target sets up what it needs, in its own environment under .venv.
PYTHON ?= python3
VENV ?= .venv
# Any torch from 2.11 works; this is the one that the figures in the docs were measured with.
TORCH ?= torch==2.13.0
# For test-gpu: the CPU build of torch brings no Triton.
TRITON ?= triton==3.9.0

BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet
# Python with no network but loopback, for whatever starts Ray.
ISOLATED := scripts/loopback_only.sh $(BIN)/python
CPP := $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

# The few tests that ask for more threads must not spin on cores that other workers need.
ONE_THREAD := OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive
# Fewer full garbage collections, in pytest and in each of the processes that tests start.
LESS_GC := PYTHONPATH="$(CURDIR)/tests/startup$(if $(PYTHONPATH),:$(PYTHONPATH))"
# A file's tests share builds and runs, so a file stays on one worker. xdist's own order would leave
# the files with few but slow tests for last.
TWO_WORKERS := -q -n 2 --dist loadfile --no-loadscope-reorder

export HF_HUB_DISABLE_TELEMETRY := 1
# Without bytecode, each of the tests' many processes would compile all that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: build databases demo test test-all test-distributed test-faults test-gpu test-learning test-slow test-vllm lint format bench docs system-tools gpu-tools vllm-env

$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	$(PIP) "$(TORCH)" "setuptools>=70.1" ninja pybind11
	touch $@

$(VENV)/.%-extra: $(VENV)/.torch pyproject.toml
	$(PIP) --no-build-isolation -e ".[$*]"
	touch $@

$(VENV)/.triton: $(VENV)/.torch
	$(PIP) "$(TRITON)"
	touch $@

$(VENV)/.docs: $(VENV)/.torch requirements-docs.txt
	$(PIP) -r requirements-docs.txt
	touch $@

# Rebuilds only the kernels whose source has changed.
build: $(VENV)/.llm-extra
	$(BIN)/python -W ignore setup.py --quiet build_ext --inplace
	$(BIN)/python -c "from rl_engine import _C"

system-tools:
	scripts/install_test_tools.sh

databases: $(VENV)/.torch
	scripts/install_databases.sh $(VENV)/mongodb

gpu-tools: $(VENV)/.torch
	PYTHON=$(BIN)/python scripts/install_gpu_tools.sh

vllm-env: $(VENV)/.torch
	PYTHON=$(BIN)/python scripts/install_vllm.sh

demo: build
	$(BIN)/python examples/demo.py

test: $(VENV)/.dev-extra build
	$(ONE_THREAD) $(LESS_GC) $(BIN)/python -m pytest $(TWO_WORKERS) -m "not slow"

# The tests marked `slow`: other builds of the kernels, torch.compile, learning, and many processes.
test-slow: $(VENV)/.dev-extra build system-tools
	$(ONE_THREAD) $(LESS_GC) $(BIN)/python -m pytest $(TWO_WORKERS) -m slow

# Both of those in one run, which imports and prepares what they share only once.
test-all: $(VENV)/.dev-extra build system-tools
	$(ONE_THREAD) $(LESS_GC) $(BIN)/python -m pytest $(TWO_WORKERS)

# Needs no GPU: kernels are compiled and emulated, and every method trains on a stand-in device.
test-gpu: $(VENV)/.dev-extra $(VENV)/.triton build gpu-tools
	$(ONE_THREAD) $(LESS_GC) $(BIN)/python -m pytest $(TWO_WORKERS) tests/gpu

# Against a real vLLM on the CPU, which has an environment of its own.
test-vllm: build vllm-env
	OMP_NUM_THREADS=1 $(LESS_GC) .venv-vllm/bin/python -m pytest -q tests/vllm

# Real ranks on gloo, and real Ray, Redis and MongoDB. Needs no GPU.
test-distributed: $(VENV)/.dev-extra build databases
	OMP_NUM_THREADS=1 $(LESS_GC) $(ISOLATED) -m pytest -q -n 2 --dist loadfile tests/distributed

# Kills, a full disk and long runs. In namespaces of its own, so that it may mount a small disk.
test-faults: $(VENV)/.dev-extra build
	OMP_NUM_THREADS=1 unshare --map-root-user --mount $(BIN)/python -m pytest -q -n 2 -rP tests/faults

# With LONG=1, also the million-step runs in Box2D and MuJoCo.
test-learning: $(VENV)/.$(if $(LONG),learning,dev)-extra build databases
	OMP_NUM_THREADS=1 $(ISOLATED) -m pytest -q -n 2 -rP tests/learning $(if $(LONG),,-k "not long")

lint: $(VENV)/.dev-extra
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CPP)
	$(BIN)/lint-imports
	$(BIN)/python scripts/check_import_circles.py rl_engine

format: $(VENV)/.dev-extra
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CPP)

bench: $(VENV)/.bench-extra build databases
	$(BIN)/python -m benchmarks.cpu_kernels
	$(BIN)/python -m benchmarks.env_stepping
	$(BIN)/python -m benchmarks.ppo_speed
	$(BIN)/python -m benchmarks.off_policy_speed
	$(BIN)/python -m benchmarks.replay
	$(BIN)/python -m benchmarks.multi_agent
	$(ISOLATED) -m benchmarks.collectors
	$(ISOLATED) -m benchmarks.stores
	$(BIN)/python -m benchmarks.grpo_step $(if $(GSM8K),--gsm8k $(GSM8K))
	$(BIN)/python -m benchmarks.charts

docs: $(VENV)/.docs
	$(BIN)/mkdocs build --strict
