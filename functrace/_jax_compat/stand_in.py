"""Making `import jax` give functrace, in this process and in those that it starts."""

import importlib
import importlib.abc
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from functrace._jax_compat import JAX_VERSION
from functrace._jax_compat.modules import version
from functrace.core.settings import config


def counterpart(name: str) -> ModuleType:
    """`functrace.x.y`, given "jax.x.y"."""
    if name == "jax":  # a script may have set such a variable just before this import
        config.update_from_environment("JAX_")
        config.update_from_environment("FUNCTRACE_")
    ours = "functrace" + name.removeprefix("jax")
    try:
        return importlib.import_module(ours)
    except ModuleNotFoundError as error:
        if error.name != ours:
            raise
        problem = f"functrace stands in for JAX here, and it has no counterpart of {name}."
        raise ModuleNotFoundError(problem, name=name) from None


class _JaxAlias(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Makes `jax.x.y` the very same module as `functrace.x.y`."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name.partition(".")[0] != "jax":
            return None
        return ModuleSpec(name, self, loader_state=counterpart(name))

    def exec_module(self, module: ModuleType) -> None:
        # An import returns whatever its loader leaves in sys.modules.
        assert module.__spec__
        sys.modules[module.__name__] = module.__spec__.loader_state


def install() -> None:
    """Make `import jax` give functrace, here and in the Python processes that this one starts."""
    sys.meta_path.insert(0, _JaxAlias())
    # Libraries choose their code by JAX's version.
    top = vars(sys.modules["functrace"])
    top.update(__version__=version.__version__, __version_info__=JAX_VERSION)
    # A worker of multiprocessing takes its parent's `sys.path`. A fork server, while it preloads
    # modules, and a plain subprocess have only the environment.
    folder = os.path.join(os.path.dirname(os.path.abspath(__file__)), "child_path")
    sys.path.insert(0, folder)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [folder, os.getenv("PYTHONPATH")]))
