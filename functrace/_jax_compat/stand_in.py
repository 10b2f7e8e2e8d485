"""Making `import jax` give functrace, in this process and in those that it starts."""

import importlib
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from functrace._jax_compat import JAX_VERSION, JAX_VERSION_INFO
from functrace.core.errors import located
from functrace.core.settings import config

# Its `jax.py` is what a new interpreter finds before any other.
_CHILD_PATH = os.path.join(os.path.dirname(os.path.abspath(__file__)), "child_path")
# To avoid importing JAX, libraries tell its arrays by the module that their class names.
_ARRAY_CLASSES = {"jax": ["Array"], "jax.experimental.sparse": ["BCOO", "BCSR", "JAXSparse"]}


def counterpart(name: str) -> ModuleType | None:
    """`functrace.x.y`, given "jax.x.y"."""
    if name == "jax":  # a script may have set such a variable just before this import
        config.update_from_environment("JAX_")
        config.update_from_environment("FUNCTRACE_")
    ours = "functrace" + name.removeprefix("jax")
    try:
        module = importlib.import_module(ours)
    except ModuleNotFoundError as error:
        if error.name != ours:
            raise
        return None
    for array_class in _ARRAY_CLASSES.get(name, ()):
        getattr(module, array_class).__module__ = name
    return module


class _JaxAlias:
    """Makes `jax.x.y` the very same module as `functrace.x.y`."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name.partition(".")[0] != "jax":
            return None
        if module := counterpart(name):
            return ModuleSpec(name, _FINDER, loader_state=module)
        # A library that only asks whether the module exists expects None, and not an error.
        asker = sys._getframe(1).f_back
        if asker and asker.f_code is importlib.util.find_spec.__code__:
            return None
        problem = f"functrace stands in for JAX here, and it has no counterpart of {name}."
        raise ModuleNotFoundError(located(problem), name=name)

    def create_module(self, spec: ModuleSpec) -> None:
        pass

    def exec_module(self, module: ModuleType) -> None:
        # An import returns whatever its loader leaves in sys.modules.
        assert module.__spec__
        sys.modules[module.__name__] = module.__spec__.loader_state


_FINDER: Any = _JaxAlias()


def install() -> None:
    """Make `import jax` give functrace, here and in the Python processes that this one starts.

    Call it before anything imports JAX, which need not be installed; if that is too late, it
    raises. From then on `__version__` is that of the JAX which functrace matches, as libraries
    choose their code by it. A second call does nothing.
    """
    ours = sys.modules["functrace"]
    if sys.modules.get("jax") not in (None, ours):
        raise RuntimeError(
            "JAX is already imported, so functrace cannot stand in for it: part of the program "
            "would go on running on JAX. Install functrace before importing JAX or any library "
            "that does. In a notebook, restart the kernel first."
        )
    if _FINDER in sys.meta_path:
        return
    sys.meta_path.insert(0, _FINDER)
    vars(ours).update(__version__=JAX_VERSION, __version_info__=JAX_VERSION_INFO)
    # A worker of multiprocessing takes its parent's `sys.path`. A fork server, while it preloads
    # modules, and a plain subprocess have only the environment.
    if _CHILD_PATH not in sys.path:
        sys.path.insert(0, _CHILD_PATH)
    others = os.getenv("PYTHONPATH", "").split(os.pathsep)
    folders = dict.fromkeys(filter(None, [_CHILD_PATH, *others]))
    os.environ["PYTHONPATH"] = os.pathsep.join(folders)


def load_ipython_extension(ipython: object) -> None:
    """What `%load_ext functrace` calls."""
    install()


def pytest_addoption() -> None:
    """The hook that `pytest -p functrace` calls first, before other plugins and any conftest."""
    install()


def pytest_report_header() -> str:
    return f"functrace stands in for JAX {JAX_VERSION}"
