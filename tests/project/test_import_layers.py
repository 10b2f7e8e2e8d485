"""Imports go one way between the layers, and the heavy libraries load only when needed."""

import ast

import pytest

from tests.support.processes import ROOT, run_python

LAYERS = ["core", "primitives", "kernels", "transforms"]  # then the public API
FOLDERS = ["functrace/core", "functrace/primitives", "kernels", "transforms"]


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("depth", range(len(LAYERS)), ids=LAYERS)
def test_a_layer_imports_only_those_below_it(depth):
    paths = list((ROOT / FOLDERS[depth]).rglob("*.py"))
    assert paths
    for path in paths:
        for package, *rest in imported_by(path):
            if package == "functrace":
                assert rest and rest[0] in LAYERS[: depth + 1], f"{path} imports {rest}"


def test_the_product_never_imports_its_oracles():
    for folder in "functrace", "kernels", "transforms":
        for path in (ROOT / folder).rglob("*.py"):
            packages = {parts[0] for parts in imported_by(path)}
            assert packages.isdisjoint(["jax", "optax", "torch"]), path


def test_importing_loads_no_compiler_or_gpu_library():
    heavy = {"numba", "llvmlite", "cupy", "scipy", "ml_dtypes"}
    modules = "functrace.nn, functrace.optim, functrace.scipy.special, functrace.scipy.linalg"
    result = run_python("-c", f"import sys, {modules}; print(sorted({heavy} & set(sys.modules)))")
    assert result.stdout == "[]\n", result.stderr
