"""Run an unchanged JAX program on functrace: in it, `import jax` gives functrace.

usage: python -m functrace script.py [args]
       python -m functrace -m module [args]
       python -m functrace -c command [args]
       python -m functrace                    a prompt, or the program on standard input
"""

import code
import os
import runpy
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from functrace._jax_compat import stand_in


def _new_main() -> dict[str, Any]:
    """The namespace of an empty `__main__`, where pickle will look for what the program defines."""
    sys.modules["__main__"] = ModuleType("__main__")
    return vars(sys.modules["__main__"])


def _interact() -> None:
    namespace = _new_main()
    if hook := getattr(sys, "__interactivehook__", None):  # history and completion
        hook()
    banner = f"Python {sys.version.split()[0]}, in which `import jax` gives functrace"
    code.interact(banner, local=namespace, exitmsg="")


def main(arguments: Sequence[str]) -> None:
    first, *rest = arguments or ["-"]
    if first in ("-h", "--help"):
        print(__doc__)
        return
    if first[:2] in ("-c", "-m") and first[2:]:
        first, rest = first[:2], [first[2:], *rest]
    if first.startswith("-") and first != "-" and not (first in ("-c", "-m") and rest):
        sys.exit(__doc__)
    if not first.startswith("-") and not os.path.exists(first):
        sys.exit(f"functrace: there is no script {first!r}")
    stand_in.install()
    sys.argv[:] = {"-m": rest, "-c": [first, *rest[1:]]}.get(first, [first, *rest])
    if first == "-m":
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    elif first == "-c":
        exec(compile(rest[0], "<string>", "exec"), _new_main())
    elif first != "-":
        sys.path.insert(0, os.path.dirname(os.path.abspath(first)))
        runpy.run_path(first, run_name="__main__")
    elif sys.flags.interactive:  # Python's own prompt follows
        _new_main()
    elif sys.stdin.isatty():
        _interact()
    else:
        exec(compile(sys.stdin.buffer.read(), "<stdin>", "exec"), _new_main())


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except Exception as error:  # report it from the script's first frame, as Python would
        entry = error.__traceback__
        while entry and entry.tb_frame.f_code.co_filename in (__file__, "<frozen runpy>"):
            entry = entry.tb_next
        sys.excepthook(type(error), error.with_traceback(entry), entry)
        sys.exit(1)
