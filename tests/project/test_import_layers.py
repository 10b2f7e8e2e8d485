"""Imports go one way between the layers, and the heavy libraries load only when needed."""

import ast
import collections
import functools
import graphlib
import itertools

import pytest

from tests.support.processes import ROOT, run_python

# A folder's parts, lowest first. Those that are not listed may lie anywhere, but in no cycle.
ORDERS = {
    "": "core primitives kernels transforms tree_util numpy lax random nn optim scipy",
    "transforms": "staging abstract batching autodiff control_flow simplify jit rules",
    "kernels": "ir backend lowering passes fusion bufferize pipeline runtime backends",
    "kernels.backends.cpu": "machine schedule llvm threads library simd",
    "kernels.backends.gpu": "limits ir schedule builder statements lower summary cost_model search",
    "kernels.backends.cuda": "driver memory codegen vendor library runtime backend",
}


def imported_by(path):
    """Dotted names as lists. The last part may be a module, or a name in one."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@functools.cache
def dependencies():
    """For each folder, the other parts of it that each of its modules and subfolders imports."""
    found = collections.defaultdict(lambda: collections.defaultdict(set))
    for top in "functrace", "kernels", "transforms":
        for path in (ROOT / top).rglob("*.py"):
            parts = path.relative_to(ROOT).with_suffix("").parts[top == "functrace" :]
            for package, *name in imported_by(path):
                for depth, (own, other) in enumerate(
                    zip(parts, name) if package == "functrace" else ()
                ):
                    if own != other:
                        found[".".join(parts[:depth])][own].add(other)
                        break
    return found


def test_no_folder_has_an_import_cycle():
    assert len(dependencies()) > 30
    for parts in dependencies().values():
        graphlib.TopologicalSorter(parts).prepare()


@pytest.mark.parametrize("folder", ORDERS)
def test_a_layer_imports_only_those_below_it(folder):
    order, parts = ORDERS[folder].split(), dependencies()[folder]
    assert set(order) <= set(parts).union(*parts.values())
    assert [pair for pair in itertools.combinations(order, 2) if pair[1] in parts[pair[0]]] == []


def test_the_compiler_does_not_import_the_public_api():
    layers = ORDERS[""].split()[:4]
    assert set().union(*(dependencies()[""][layer] for layer in layers)) <= set(layers)


def test_no_back_end_imports_another():
    assert set().union(*dependencies()["kernels.backends"].values()) <= {"gpu"}
    assert "gpu" not in dependencies()["kernels.backends"]


def test_the_product_never_imports_its_oracles():
    for folder in "functrace", "kernels", "transforms":
        for path in (ROOT / folder).rglob("*.py"):
            packages = {parts[0] for parts in imported_by(path)}
            assert packages.isdisjoint(["jax", "optax", "torch"]), path


def test_importing_loads_no_compiler_or_gpu_library():
    heavy = {
        "numba",
        "llvmlite",
        "cupy",
        "scipy",
        "ml_dtypes",
        "safetensors",
        "functrace.kernels.ir",
    }
    modules = "functrace.nn, functrace.optim, functrace.scipy.special, functrace.scipy.linalg"
    result = run_python("-c", f"import sys, {modules}; print(sorted({heavy} & set(sys.modules)))")
    assert result.stdout == "[]\n", result.stderr
