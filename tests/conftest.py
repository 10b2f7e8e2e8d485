"""Options and settings for the whole suite."""

import os
import shutil
import sys
import tempfile

import pytest

import functrace as ft
from tests.support.rotation import Rotation, default_seed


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
    parser.addoption(
        "--rotation",
        type=int,
        metavar="SEED",
        help="the seed of this run's sample of the slow checks; by default, from the commit",
    )


def pytest_configure(config):
    # JAX is only an oracle. On a GPU, each worker's would take three quarters of the memory.
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
    if ft.config.device is None and ft.default_backend() == "wgpu":  # it has tests of its own
        os.environ["FUNCTRACE_DEVICE"] = "cpu"
        ft.config.update("device", "cpu")
    ft.config.update("check_programs", True)
    ft.config.update("traceback_filtering", "off")
    if "FUNCTRACE_CACHE_DIR" not in os.environ:  # workers and subprocesses inherit the folder
        folder = os.environ["FUNCTRACE_CACHE_DIR"] = tempfile.mkdtemp(prefix="functrace-tests-")
        ft.config.update("cache_dir", folder)
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    config.addinivalue_line("markers", "rotating(n): each case runs with one seed in n")
    if hasattr(config, "workerinput"):
        config.option.rotation = config.workerinput["rotation"]
    elif config.option.rotation is None:
        config.option.rotation = default_seed()


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    """Give xdist's workers our seed, as the commit or the date may change while they start."""
    node.workerinput["rotation"] = node.config.option.rotation


def pytest_report_header(config):
    return f"rotation: --rotation={config.option.rotation}"


def pytest_sessionstart(session):
    config, reporter = session.config, session.config.pluginmanager.getplugin("terminalreporter")
    if reporter and not reporter.showheader and not hasattr(config, "workerinput"):  # under -q
        reporter.write_line(pytest_report_header(config))


def pytest_terminal_summary(terminalreporter, exitstatus, config):
    skipped = (str(report.longrepr[-1]) for report in terminalreporter.stats.get("skipped", ()))
    for reason in {text for text in skipped if "wgpu is not tested" in text}:
        terminalreporter.write_line(f"{reason} `make lavapipe` installs a software driver.")
    if exitstatus == pytest.ExitCode.TESTS_FAILED:
        terminalreporter.write_line(f"To repeat this sample: --rotation={config.option.rotation}")


def pytest_collection_modifyitems(config, items):
    rotation = Rotation.of(config)
    for item in items:
        marker = item.get_closest_marker("rotating")
        if marker and not rotation.takes(item.name, *marker.args):
            item.add_marker(pytest.mark.skip("not in this seed's sample; --thorough runs it"))


@pytest.fixture(scope="session")
def rotation(pytestconfig):
    return Rotation.of(pytestconfig)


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
