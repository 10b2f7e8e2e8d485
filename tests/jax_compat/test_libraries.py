"""Quick programs on the pinned releases of JAX's libraries."""

import importlib.metadata
import pathlib
import tomllib

import pytest

from tests.support.processes import ROOT, run_python

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
PINS = dict(pin.split("==") for pin in PROJECT["optional-dependencies"]["libraries"])


@pytest.mark.parametrize("library", ["flax", "diffrax", "numpyro"])
def test_a_library_runs_unchanged(library):
    if PINS[library] not in [x.version for x in importlib.metadata.distributions(name=library)]:
        pytest.skip(f"needs {library} {PINS[library]}, of the extra `libraries`")
    programs = pathlib.Path(__file__).with_name("library_programs.py")
    result = run_python("-m", "functrace", programs, library)
    assert result.stdout == "functrace\n", result.stderr
