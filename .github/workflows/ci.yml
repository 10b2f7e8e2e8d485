name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 3 * * 0" # weekly, with every slow check
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: true

defaults:
  run:
    shell: bash

jobs:
  check:
    name: Lint and manual
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
      - run: make lint docs
      - uses: docker://rhysd/actionlint:1.7.7
      - uses: actions/upload-artifact@v4
        with:
          name: manual
          path: build/site

  test:
    name: Python ${{ matrix.python }} on ${{ matrix.os }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: ${{ github.event_name == 'schedule' && 360 || 60 }}
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, windows-2025]
        python: ["3.11", "3.12", "3.13"]
    env:
      # Windows has no mpich wheel, so its tests of several processes are skipped.
      EXTRAS: examples,dev,libraries,nvrtc${{ !startsWith(matrix.os, 'windows') && ',mpi' || '' }}
    steps:
      - name: Keep the links from functrace/ to kernels/ and transforms/
        run: git config --global core.symlinks true
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
          cache: pip
      - run: python -m pip install -e ".[$EXTRAS]"
      - run: python -m pytest -q -n auto ${{ github.event_name == 'schedule' && '--thorough' || '' }}

  wgpu:
    name: WGSL on a software Vulkan driver
    runs-on: ubuntu-24.04
    timeout-minutes: ${{ github.event_name == 'schedule' && 360 || 30 }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
      - uses: mamba-org/setup-micromamba@v2
      - run: make lavapipe
      - run: make test-wgpu
        env:
          PYTEST_ADDOPTS: ${{ github.event_name == 'schedule' && '--thorough' || '' }}
