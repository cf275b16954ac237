PYTHON ?= python3
VENV ?= .venv
OUT ?= build/gpu
CARDS ?= 90,80,80,86,89,100,120
BIN := $(VENV)/bin
IN_PARALLEL = $(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal
ON_NULL_GPU = $(BIN)/python -m tests.null_gpu --arch $(CARDS) -m pytest -q tests/gpu_path tests/tools
# What depends on Triton's version. The tables of GPUs other than sm_80 and sm_90 are left to the venv's, to save time.
TRITON_TESTS = $(BIN)/python -m pytest -q -m "(kernel or compiles) and not gpu and not other_gpus" -k "not cuda"

.PHONY: demo parity test test-all test-further test-slow test-null-gpu test-oldest test-newest lint bench gpu

demo: $(VENV)/.with-demo
	$(BIN)/chvit demo $(ARGS)

parity: $(VENV)/.with-parity
	$(IN_PARALLEL) -m kernel tests/kernels $(ARGS)

test: $(VENV)/.with-test
	$(IN_PARALLEL) -m "not slow and not null_gpu" $(ARGS)

test-all: test
	$(MAKE) test-further

# All that `test` leaves out. The first three are one process each, so they run side by side, and the last fills the gap.
test-further: $(VENV)/.with-test build/oldest build/newest
	$(MAKE) --jobs 2 --keep-going --output-sync test-oldest test-null-gpu test-newest test-slow

# The slow cases of compiling for sm_80 and sm_90 run on the oldest Triton and on the newest, and not a third time here.
test-slow: $(VENV)/.with-test
	$(IN_PARALLEL) -m "slow and (other_gpus or not compiles)" $(ARGS)

# One process sees a card of each architecture that has a tile table. The commands take the first.
test-null-gpu: $(VENV)/.with-test
	$(ON_NULL_GPU) -m "null_gpu and not quick_null_gpu" $(ARGS)

test-oldest: export PYTHONPATH := $(CURDIR)/build/oldest
test-oldest: build/oldest
	$(ON_NULL_GPU) -m "null_gpu and oldest_torch"
	$(TRITON_TESTS) --ignore tests/kernels/test_as_ops.py tests/kernels tests/models/test_golden.py

# torch pins one Triton, which may be behind the newest.
test-newest: export PYTHONPATH := $(CURDIR)/build/newest
test-newest: build/newest $(VENV)/.with-test
	$(TRITON_TESTS) tests/kernels/test_gpu_targets.py tests/kernels/scale_attention/test_triton_compiles.py \
		tests/models/test_golden.py

lint: $(VENV)/.with-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

bench: $(VENV)/.with-test
	$(BIN)/python -m pytest -q bench $(ARGS)

# Uses the Python that it finds, and installs nothing. STAGES=first picks a part; TOY=1 rehearses on a CPU.
gpu:
	$(PYTHON) bench/gpu.py --out $(OUT) $(if $(TOY),--toy) $(STAGES)

# Other versions go in folders of their own, ahead of the venv on the path. They share its CUDA libraries.
build/oldest: | $(VENV)/.with-test
	$(BIN)/python -m pip install --no-deps --target $@ "torch==2.11.*" "torchvision==0.26.*" "triton==3.6.*" "numpy<2.4"
	ln -s $(abspath $(VENV))/lib/python*/site-packages/nvidia $@/

build/newest: | $(VENV)/.with-test
	$(BIN)/python -m pip install --no-deps --target $@ triton

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.with-%: pyproject.toml setup.py $(wildcard csrc/*.* csrc/*/*.*) | $(BIN)/python
	$(BIN)/python -m pip install --editable ".[$*]"
	touch $@
