"""Routines that serve every shape. Each is compiled once, when a program first calls it."""

import re
from collections.abc import Callable

import numpy as np

from functrace.core.dtypes import DType
from functrace.kernels.backends.cpu.llvm.builder import Function, module_text
from functrace.kernels.backends.cpu.machine import Library

_Writer = Callable[..., Function]
_PREFIX = "functrace_routine"
_writers: dict[str, _Writer] = {}
_published: set[str] = set()


def routine(write: _Writer) -> Callable[..., str]:
    """Turn `write(name, dtype, *numbers)`, which leaves out the return, into a function from
    `(dtype, *numbers)` to the name by which to call what it writes."""
    _writers[write.__name__] = write

    def name(dtype: DType, *numbers: int) -> str:
        return ".".join([_PREFIX, write.__name__, str(dtype), *(f"{x:d}" for x in numbers)])

    return name


def missing(text: str) -> dict[str, str]:
    """The LLVM IR of each routine that `text` declares and that is not loaded yet, by name."""
    texts = {}
    for name in re.findall(rf"^declare void @({_PREFIX}[\w.]+)", text, re.M):
        if name not in _published and name not in texts:
            _, kind, dtype, *numbers = name.split(".")
            f = _writers[kind](name, np.dtype(dtype), *map(int, numbers))
            f.do("ret void")
            texts[name] = module_text([f])
    return texts


def publish(name: str, code: bytes) -> None:
    Library(code).publish(name)
    _published.add(name)
