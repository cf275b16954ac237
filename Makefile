PYTHON ?= python3
VENV ?= .venv
OUT ?= build/gpu
CARDS ?= 90,80,80,86,89,100,120
BIN := $(VENV)/bin

.PHONY: demo test test-null-gpu lint bench gpu

demo: $(VENV)/.with-demo
	$(BIN)/chvit demo $(ARGS)

test: $(VENV)/.with-test
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal -m "not null_gpu" $(ARGS)

# One process sees a card of each architecture that has a tile table. The commands take the first.
test-null-gpu: $(VENV)/.with-test
	$(BIN)/python -m tests.null_gpu --arch $(CARDS) -m pytest -q -m null_gpu tests/gpu_path tests/tools $(ARGS)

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

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.with-%: pyproject.toml setup.py $(wildcard csrc/*.* csrc/*/*.*) | $(BIN)/python
	$(BIN)/python -m pip install --editable ".[$*]"
	touch $@
