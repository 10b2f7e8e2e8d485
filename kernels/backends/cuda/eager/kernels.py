"""Eager operations as single kernels that serve every shape.

CuPy compiles a kernel on the first use of each of its functions. As a chain of those, a hash takes
seconds to compile and a hundred launches to run. Its sums compile CUB, for seconds more.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from functrace.core import dtypes
from functrace.core.dtypes import DType
from functrace.core.types import Shape, ceil_div
from functrace.kernels.backends.cuda import driver
from functrace.kernels.backends.cuda.parts import defining, source_file
from functrace.primitives.movement import Axes
from functrace.primitives.pointwise import threefry_rounds
from functrace.primitives.reductions import identity
from functrace.primitives.special import single_erf_inv

_THREADS = 256
_MIN_TERMS = 16  # for one thread, before a reduction takes a second launch
_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long long"}
COMBINATIONS = {
    "add": "(a + b)",
    "mul": "(a * b)",
    "max": "(a > b || a != a ? a : b)",
    "min": "(a < b || a != a ? a : b)",
}


def _operator(template: str) -> Any:
    return lambda x, *others: x.made(template, *others)


class _Term:
    """A C variable. A formula that is applied to terms writes its own statements, into `lines`."""

    def __init__(self, lines: list[str], expression: str) -> None:
        self.lines, self.name = lines, f"v{len(lines)}"
        lines.append(f"const auto {self.name} = {expression};")

    def made(self, template: str, *others: Any) -> "_Term":
        return _Term(self.lines, template.format(*map(_spelled, (self, *others))))

    __add__, __sub__, __neg__ = _operator("{} + {}"), _operator("{} - {}"), _operator("-{}")
    __mul__ = __rmul__ = _operator("{} * {}")
    __xor__, __or__ = _operator("{} ^ {}"), _operator("{} | {}")
    __lshift__, __rshift__ = _operator("{} << {}"), _operator("{} >> {}")
    __lt__, __eq__ = _operator("{} < {}"), _operator("{} == {}")


def _spelled(x: _Term | float) -> str:
    if isinstance(x, _Term):
        return x.name
    if isinstance(x, int):
        return str(x)
    return "__int_as_float(0x7f800000)" if x == math.inf else f"{x!r}f"


def threefry_source() -> str:
    lines: list[str] = []
    key, counter = (
        (_Term(lines, f"(unsigned)({x} >> 32)"), _Term(lines, f"(unsigned){x}")) for x in "xy"
    )
    high, low = threefry_rounds(key, counter)
    return "\n".join([*lines, f"out = (unsigned long long){high.name} << 32 | {low.name}"])


def erf_inv_source() -> str:
    lines: list[str] = []
    functions = map(_operator, ["log1pf({})", "sqrtf({})", "{} ? {} : {}"])
    result = single_erf_inv(_Term(lines, "x"), *functions)
    return "\n".join([*lines, f"out = {result.name}"])


def shift_source(is_left: bool, is_signed: bool) -> str:
    """A count that is negative, or the width or more, shifts everything out."""
    rest = "x < 0 ? -1 : 0" if is_signed and not is_left else "0"
    return f"out = (unsigned long long)y < 8 * sizeof(T) ? x {'<<' if is_left else '>>'} y : {rest}"


@functools.cache
def elementwise(xp: Any, name: str, arity: int, source: Callable[..., str], *options: Any) -> Any:
    """The kernel that sets `out` from `x` and `y`, all of one type, by `source(*options)`."""
    operands = ", ".join(f"T {x}" for x in "xy"[:arity])
    return xp.ElementwiseKernel(
        operands, "T out", source(*options), name, options=("--fmad=false",)
    )


def _c_type(dtype: DType) -> str:
    if dtype.kind == "f":
        return "float" if dtype == dtypes.float32 else "double"
    return f"{'un' * (dtype.kind == 'u')}signed {_INTEGERS[dtype.itemsize]}"


@functools.cache
def _reduction(xp: Any, op: str, *types: DType) -> Any:
    macros = dict(zip(("Element", "Total", "Result"), map(_c_type, types)))
    source = defining({**macros, "THREADS": _THREADS, "COMBINE(a, b)": COMBINATIONS[op]})
    return xp.RawKernel(source + source_file("reduction.cu"), "reduction")


def can_reduce(x: Any, op: str, axes: Axes) -> bool:
    is_plain = x.dtype.kind in "iu" or x.dtype in (dtypes.float32, dtypes.float64)
    are_adjacent = bool(axes) and max(axes) - min(axes) < len(axes)
    return op in COMBINATIONS and is_plain and are_adjacent and x.size and x.flags.c_contiguous


def reduced(xp: Any, x: Any, op: str, axes: Axes, total: DType, result: DType) -> Any:
    """Accumulates in the type `total`."""
    before, after = x.shape[: min(axes)], x.shape[max(axes) + 1 :]
    outer, inner = math.prod(before), math.prod(after)
    length, power = x.size // (outer * inner), lambda n: 1 << (max(n, 1) - 1).bit_length()
    enough = 8 * _THREADS * driver.limits().processors
    team = min(power(length // 4), _THREADS // min(power(inner), 32))
    chunks = max(min(enough // (outer * inner * team), length // (team * _MIN_TERMS)), 1)
    shape: Shape = (*before, *[chunks] * (chunks > 1), *after)
    out = xp.empty(shape, total if chunks > 1 else result)
    sizes = *map(np.int64, (out.size, length, inner)), np.int32(chunks), np.int32(team)
    arguments = x, out, total.type(identity(op, total)), *sizes
    blocks = ceil_div(out.size, _THREADS // team)
    _reduction(xp, op, x.dtype, total, out.dtype)((blocks,), (_THREADS,), arguments)
    return reduced(xp, out, op, (len(before),), total, result) if chunks > 1 else out
