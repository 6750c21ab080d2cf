PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CONDA ?= $(shell command -v micromamba || command -v mamba || command -v conda)
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist worksteal
BENCHMARKS := matmul filtered more_chips cuda_kernels triton_kernels tensix dropin shapes whole_models pytorch_mode fitting timing verdicts sparse_core

.PHONY: gpu demo test test-slow lint sweep bench

demo: $(VENV)/.installed
	$(BIN)/tiletwin demo

test: $(VENV)/.installed-llama
	$(PYTEST) -m "not slow"

test-slow: $(VENV)/.installed-llama
	$(PYTEST) -m slow

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict src

sweep: $(VENV)/.installed-dev
	$(BIN)/python tests/long_sweep.py

bench: $(VENV)/.installed-llama
	for name in $(BENCHMARKS); do $(BIN)/python benchmarks/$$name.py || exit; done

gpu: $(VENV)/.installed-gpu
	$(BIN)/tiletwin verify --target torch --output card.npz

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.installed-gpu: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[torch,cuda]"
	touch $@ $(VENV)/.installed

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@ $(VENV)/.installed

# conda-forge's build takes seconds, and has llama.cpp's programs. pip's has none, and compiles for a quarter of an hour.
$(VENV)/.installed-llama: | $(VENV)/.installed-dev
ifneq ($(CONDA),)
	$(CONDA) create --yes --quiet --prefix $(abspath $(VENV))/llama --override-channels --channel conda-forge "llama.cpp=9222=cpu*"
else
	$(BIN)/python -m pip install --quiet llama-cpp-python==0.3.38
endif
	touch $@
