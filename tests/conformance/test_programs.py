"""Whole programs give JAX's results with nothing changed but the library."""

import importlib

import numpy as np
import pytest

import functrace as ft
from tests.conformance.programs import PROGRAMS


@pytest.mark.rotating(3)  # JAX is slow to compile these
@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)
def test_program_agrees_with_jax(program):
    jax = pytest.importorskip("jax")
    importlib.import_module("jax.scipy.linalg")
    found = program(ft)
    with jax.default_device(jax.devices("cpu")[0]):  # where its products are in full float32
        expected = program(jax)
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        ours, theirs = np.asarray(found[name]), np.asarray(value)
        np.testing.assert_allclose(ours, theirs, 2e-3, 2e-4, err_msg=name, strict=True)
