PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TESTS ?= tests

.PHONY: demo test test-slow lint docs gpu
demo: $(VENV)/.tutorials
	$(BIN)/python -m tutorials.quickstart

test: $(VENV)/.test
	$(BIN)/python -m pytest -n 2 --dist worksteal -m "not slow" $(TESTS)

test-slow: $(VENV)/.test
	$(BIN)/python -m pytest -n 2 --dist worksteal -m slow $(TESTS)

gpu: $(VENV)/.benchmarks
	$(BIN)/python -c "import torch; assert torch.cuda.is_available(), 'There is no GPU.'"
	$(BIN)/python -m pytest tests/test_devices.py
	$(BIN)/python -m benchmarks.speed --device cuda

docs: $(VENV)/.dev
	$(BIN)/sphinx-build --quiet --fail-on-warning --conf-dir docs . output/site

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Each stamp records that one of pyproject.toml's extras is installed.
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
