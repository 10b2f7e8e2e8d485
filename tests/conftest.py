"""Options and settings for the whole suite."""

import os
import shutil
import sys
import tempfile

import pytest

import functrace as ft


def pytest_addoption(parser):
    parser.addoption(
        "--table",
        action="append",
        metavar="AREA",
        help="import and run only tests/ops/tables/AREA.py among the operation tables",
    )
    parser.addoption(
        "--thorough",
        action="store_true",
        help="run every sample of every operation through every transform and emitter",
    )


def pytest_configure(config):
    ft.config.update("check_programs", True)
    ft.config.update("traceback_filtering", "off")
    if "FUNCTRACE_CACHE_DIR" not in os.environ:  # workers and subprocesses inherit the folder
        folder = os.environ["FUNCTRACE_CACHE_DIR"] = tempfile.mkdtemp(prefix="functrace-tests-")
        ft.config.update("cache_dir", folder)
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


@pytest.fixture
def double_precision():
    with ft.enable_x64():
        yield


@pytest.fixture
def thorough(request):
    if not request.config.getoption("thorough"):
        pytest.skip("needs --thorough")


@pytest.fixture
def torch(thorough):
    return pytest.importorskip("torch")


@pytest.fixture
def transformers(torch, monkeypatch):
    # It would take the checkout's kernels/ folder for the Hugging Face package of that name.
    monkeypatch.setitem(sys.modules, "kernels", None)
    return pytest.importorskip("transformers")
