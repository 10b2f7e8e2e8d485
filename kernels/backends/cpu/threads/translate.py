"""Has Numba translate `source.py` into `pool.ll`. Run this module after changing the pool.

Importing Numba and typing the source take seconds, which every new machine, container and CI job
would spend before its first result. So the LLVM IR is kept, in a form that suits any processor.
"""

import hashlib
import re
from pathlib import Path

import llvmlite.binding as llvm

from functrace.kernels.backends.cpu.threads.pool import ENTRIES, TRANSLATION

_SOURCES = ("source", "layout", "translate")


def heading() -> str:
    """The first line of the translation, which tells whether it is of the present sources."""
    text = "".join((Path(__file__).parent / f"{name}.py").read_text() for name in _SOURCES)
    digest = hashlib.sha256(text.encode()).hexdigest()[:16]
    return f"; Written by `python -m {__package__}.translate` from sources {digest}.\n"


def _without_error_handling(text: str) -> str:
    """Numba's wrappers name its error handling, which this code never reaches. Define it away."""
    text = re.sub(
        r"^declare (?![^\n]*@llvm\.)([^\n]*\))[^\n)]*$",
        r"define internal \1 { unreachable }",
        text,
        flags=re.M,
    )
    return re.sub(
        r"= external (?:local_unnamed_addr )?global ([^\n,]+)",
        r"= internal global \1 zeroinitializer",
        text,
    )


def _entry_alone(text: str, name: str, public: str) -> list[str]:
    """One entry point with all its callees inlined, and the intrinsics that it needs."""
    text = re.sub(r"\bnoinline\b", "nounwind", _without_error_handling(text))
    module = llvm.parse_assembly(text)
    for function in module.functions:
        if function.name != name and not function.is_declaration:
            function.linkage = "internal"
            function.add_function_attribute("alwaysinline")
    module.get_function(name).name = public
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_unrolling = False
    builder = llvm.create_pass_builder(
        llvm.Target.from_default_triple().create_target_machine(), options
    )
    builder.getModulePassManager().run(module, builder)
    return list(map(str, module.functions))


def _portable(function: str) -> str:
    """Without comments, metadata and groups of attributes, which lie outside the function."""
    function = re.sub(r"^;.*\n| *; preds.*|, ![\w.]+ !\d+| #\d+", "", function, flags=re.M)
    return function.replace(") local_unnamed_addr {", ") nounwind {").replace('"yield"', '"pause"')


def translation() -> str:
    from functrace.kernels.backends.cpu.threads import source  # the heading needs no Numba

    entries = zip(source.compile_entries(), ENTRIES, strict=True)
    parts = [part for entry, name in entries for part in _entry_alone(*entry, name)]
    return "\n".join([heading(), *dict.fromkeys(map(_portable, parts))])


if __name__ == "__main__":
    TRANSLATION.write_text(translation())
