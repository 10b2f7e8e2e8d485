# Each target makes and fills .venv by itself.
PYTHON ?= python3
BIN := .venv/bin

# The extra that suits this machine's NVIDIA driver: cuda12, cuda13, or nothing without one.
CUDA ?= $(shell nvidia-smi 2>/dev/null | sed -n -e 's/.*CUDA.* Version: *12\..*/cuda12/p' \
	-e 's/.*CUDA.* Version: *1[3-9]\..*/cuda13/p')
COMMA := ,

# Once `make lavapipe` has installed a software Vulkan driver, every target can use it.
LAVAPIPE := $(CURDIR)/build/lavapipe
ifneq ($(wildcard $(LAVAPIPE)/loader),)
export LD_LIBRARY_PATH := $(LAVAPIPE)/loader$(if $(LD_LIBRARY_PATH),:$(LD_LIBRARY_PATH))
export VK_ADD_DRIVER_FILES := $(wildcard $(LAVAPIPE)/share/vulkan/icd.d/lvp_icd.*.json)
endif

.PHONY: demo test test-thorough test-wgpu lint lint-workflow lavapipe bench docs

demo: .venv/examples.installed $(if $(filter wgpu vulkan metal,$(FUNCTRACE_DEVICE)),.venv/wgpu.installed)
	$(BIN)/python examples/digits_mlp.py

# Many tests start Python afresh, so compile the bytecode even where Python is told not to.
test: .venv/dev.installed
	$(BIN)/python -m compileall -q functrace kernels transforms
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8

test-thorough: .venv/dev.installed
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --thorough

# It fails, and does not skip, if there is no adapter.
test-wgpu: .venv/dev.installed
	$(BIN)/python -c "import functrace; print(functrace.devices('wgpu')[0].device_kind)"
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 -k wgpu

lint: .venv/dev.installed
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy

# actionlint is not a Python package. It comes from the path, or else from conda-forge.
lint-workflow: export PATH := $(PATH):$(CURDIR)/build/actionlint/bin
lint-workflow:
	command -v actionlint || micromamba create -q -y -p ./build/actionlint -c conda-forge actionlint
	env actionlint

# Debian 12's lavapipe is too old: it ends loops early. Of conda's libraries, only the loader joins the path.
lavapipe:
	micromamba create -q -y -p $(LAVAPIPE) -c conda-forge mesa-lavapipe=26.2.3 libvulkan-loader
	mkdir -p $(LAVAPIPE)/loader
	ln -sf ../lib/libvulkan.so.1 $(LAVAPIPE)/loader

bench: .venv/dev.installed
	$(BIN)/python benchmarks/compare.py

docs: .venv/docs.installed
	$(BIN)/sphinx-build -q -W -j auto -c docs -d build/doctrees . build/site

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/examples.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e ".[examples$(if $(CUDA),$(COMMA)$(CUDA))]"
	touch $@

.venv/wgpu.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e ".[wgpu]"
	touch $@

.venv/docs.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e ".[docs]"
	touch $@

.venv/dev.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e ".[examples,dev,libraries,mpi,wgpu,$(or $(CUDA),nvrtc)]"
	touch $@
