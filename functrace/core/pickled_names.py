"""Where to find the names that pickles of version 0.1.0 hold, and that have since moved.

A pickle names a function or a class by the module that defined it, which `pickle` imports. If that
module is gone, a finder gives a stand-in. An `import` statement does not find one.
"""

import contextlib
import dis
import functools
import importlib
import sys
import warnings
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType
from typing import Any

from functrace.core.devices import load
from functrace.core.tree_nodes import BUILT_IN, RULES
from functrace.core.trees import flatten

# Old module: {new module: names}, all within `functrace`.
_MOVED = {
    "_tree_def": {"tree_util": "tree_flatten treedef_tuple"},
    "scipy.sparse._krylov": {"scipy.sparse.linalg": "bicgstab cg gmres"},
    "transforms.abstract": {"_jax_compat.jaxpr.tracing": "make_jaxpr"},
    "transforms.callbacks": {"transforms.control_flow.callbacks": "io_callback pure_callback"},
    "transforms.checkpoint": {"transforms.control_flow.checkpoint": "checkpoint"},
    "transforms.closures": {"transforms.autodiff.closures": "closure_convert custom_gradient"},
    "transforms.custom": {"transforms.autodiff.custom_rules": "custom_jvp custom_vjp"},
    "transforms.derivatives": {
        "transforms.autodiff.api": "grad jvp linear_transpose linearize value_and_grad vjp"
    },
    "transforms.jacobians": {"transforms.autodiff.jacobians": "hessian jacfwd jacrev"},
    "transforms.jit": {"transforms.jit.api": "Jitted clear_caches jit"},
    "transforms.stages": {"transforms.jit.stages": "Compiled Lowered MemoryAnalysis"},
    "transforms.vmap": {"transforms.batching.api": "vmap"},
}


def _structure_from_optree() -> Any:
    """Stands for `PyTreeDef`, which is looked up before optree looks for its nodes' classes."""
    optree = importlib.import_module("optree")
    for kind in RULES.keys() - BUILT_IN:
        # An earlier pickle may have registered it, and optree remarks on a named tuple.
        with contextlib.suppress(ValueError), warnings.catch_warnings(action="ignore"):
            optree.register_pytree_node(kind, *RULES[kind][:2], namespace="functrace")
    return lambda spec: flatten(spec.unflatten(range(spec.num_leaves)))[1]


def moved_from(module: str, name: str) -> Any:
    """With its first argument given, the `__getattr__` of a module that names have left."""
    if (module, name) == ("functrace._tree_def", "PyTreeDef"):
        return _structure_from_optree()
    for home, names in _MOVED[module.removeprefix("functrace.")].items():
        if name in names.split():
            return load(f"functrace.{home}:{name}")
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


def _is_import_statement(frame: FrameType | None) -> bool:
    while frame and frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    return frame is not None and frame.f_code.co_code[frame.f_lasti] == dis.opmap["IMPORT_NAME"]


class _StandIns:
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        package, _, within = name.partition(".")
        if package != "functrace" or within not in _MOVED or _is_import_statement(sys._getframe(1)):
            return None
        return ModuleSpec(name, _FINDER)

    def create_module(self, spec: ModuleSpec) -> None:
        pass

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = functools.partial(moved_from, module.__name__)


_FINDER: Any = _StandIns()
sys.meta_path.append(_FINDER)  # last, so that it is asked only about modules that do not exist
