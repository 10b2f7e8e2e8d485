"""Run an unchanged JAX program on functrace: in it, `import jax` gives functrace.

usage: python -m functrace script.py [args]
       python -m functrace -m module [args]
"""

import os
import runpy
import sys
from collections.abc import Sequence

from functrace._jax_compat import stand_in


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
    stand_in.install()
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
