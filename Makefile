# Each target makes and fills .venv by itself.
PYTHON ?= python3
BIN := .venv/bin

# The extra that suits this machine's NVIDIA driver: cuda12, cuda13, or nothing without one.
CUDA ?= $(shell nvidia-smi 2>/dev/null | sed -n -e 's/.*CUDA.* Version: *12\..*/cuda12/p' \
	-e 's/.*CUDA.* Version: *1[3-9]\..*/cuda13/p')
COMMA := ,

.PHONY: demo test test-thorough lint lint-workflow bench docs

demo: .venv/examples.installed
	$(BIN)/python examples/digits_mlp.py

# Many tests start Python afresh, so compile the bytecode even where Python is told not to.
test: .venv/dev.installed
	$(BIN)/python -m compileall -q functrace kernels transforms
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8

test-thorough: .venv/dev.installed
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --thorough

lint: .venv/dev.installed
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy

# actionlint is not a Python package. It comes from the path, or else from conda-forge.
lint-workflow: export PATH := $(PATH):$(CURDIR)/build/actionlint/bin
lint-workflow:
	command -v actionlint || micromamba create -q -y -p ./build/actionlint -c conda-forge actionlint
	env actionlint

bench: .venv/dev.installed
	$(BIN)/python benchmarks/compare.py

docs: .venv/docs.installed
	$(BIN)/sphinx-build -q -W -j auto -c docs -d build/doctrees . build/site

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/examples.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e ".[examples$(if $(CUDA),$(COMMA)$(CUDA))]"
	touch $@

.venv/docs.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e ".[docs]"
	touch $@

.venv/dev.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e ".[examples,dev,libraries,mpi,$(or $(CUDA),nvrtc)]"
	touch $@
