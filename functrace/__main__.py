"""Run an unchanged JAX program on functrace: in it, `import jax` gives functrace.

usage: python -m functrace script.py [args]
       python -m functrace -m module [args]
"""

import importlib
import importlib.abc
import os
import runpy
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from functrace.core.settings import config


class _JaxAlias(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Makes `jax.x.y` the very same module as `functrace.x.y`."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name.partition(".")[0] != "jax":
            return None
        if name == "jax":  # a script may have set such a variable just before this import
            config.update_from_environment("JAX_")
            config.update_from_environment("FUNCTRACE_")
        ours = "functrace" + name.removeprefix("jax")
        try:
            module = importlib.import_module(ours)
        except ModuleNotFoundError as error:
            if error.name != ours:
                raise
            problem = f"functrace stands in for JAX here, and it has no counterpart of {name}."
            raise ModuleNotFoundError(problem, name=name) from None
        return ModuleSpec(name, self, loader_state=module)

    def exec_module(self, module: ModuleType) -> None:
        # An import returns whatever its loader leaves in sys.modules.
        assert module.__spec__
        sys.modules[module.__name__] = module.__spec__.loader_state


def main(arguments: Sequence[str]) -> None:
    if list(arguments[:1]) in (["-h"], ["--help"]):
        print(__doc__)
        return
    as_module = list(arguments[:1]) == ["-m"]
    sys.argv[:] = arguments[as_module:]
    if not sys.argv:
        sys.exit(__doc__)
    if not as_module and not os.path.exists(sys.argv[0]):
        sys.exit(f"functrace: there is no script {sys.argv[0]!r}")
    sys.meta_path.insert(0, _JaxAlias())
    if as_module:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.path.insert(0, os.path.dirname(os.path.abspath(sys.argv[0])))
        runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except Exception as error:  # report it from the script's first frame, as Python would
        entry = error.__traceback__
        while entry and entry.tb_frame.f_code.co_filename in (__file__, "<frozen runpy>"):
            entry = entry.tb_next
        sys.excepthook(type(error), error.with_traceback(entry), entry)
        sys.exit(1)
