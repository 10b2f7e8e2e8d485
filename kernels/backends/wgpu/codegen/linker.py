"""Completing a shader with the functions that it calls, if the adapter has their types."""

import functools
import inspect
import re
import string
from importlib import resources

import numpy as np

from functrace.core.dtypes import DType, float32, float64
from functrace.kernels.backends.wgpu.capabilities import Capabilities, UnsupportedError
from functrace.kernels.backends.wgpu.codegen import math
from functrace.kernels.backends.wgpu.codegen.expressions import expression, held_as, literal
from functrace.kernels.ir.scalar import Call, Const, Graph, Node, Op, reachable
from functrace.kernels.lowering.math import HALF_PI

_TYPES = {"f32": float32, "f64": float64}
_CALLED = re.compile(r"\b(\w+_(?:f32|f64|b?float\d\d))\(")
_ZERO = "var<private> zero: u32;  // always 0, which no compiler can know"


@functools.cache
def source_file(name: str) -> str:
    """Without the comments that have lines of their own."""
    text = (resources.files("functrace.kernels.backends.wgpu") / "sources" / name).read_text()
    return re.sub(r"^ *//.*\n", "", text, flags=re.M).strip()


def facts_of(type: str) -> dict[str, object]:
    """What the sources may ask of a float type."""
    info, suffix = np.finfo(_TYPES[type]), "u" if type == "f32" else "lu"
    high, rest, _ = HALF_PI[info.dtype]
    return {
        "T": type,
        "U": f"u{info.bits}",
        "FRACTION": info.nmant,
        "BIAS": info.maxexp - 1,
        "MAGNITUDE": f"{(1 << info.bits - 1) - 1:#x}{suffix}",
        "INFINITY": f"{(1 << info.nexp) - 1 << info.nmant:#x}{suffix}",
        "ONE": f"{info.maxexp - 1 << info.nmant:#x}{suffix}",
        "SIGN": f"{1 << info.bits - 1:#x}{suffix}",
        "SMALL": repr(2.0 ** (-3 * info.maxexp // 4)),
        "EPSILON": repr(float(info.eps)),
        "SCALE": repr(2.0 ** (info.maxexp // 4)),
        "HALF_PI": literal(high, info.dtype),
        "HALF_PI_REST": literal(rest, info.dtype),
        "COLUMNS": 9 if type == "f32" else 13,  # for the worst cancellation that the type has
    }


@functools.cache
def _written_by_hand(keeps_fma: bool) -> dict[str, str]:
    names = "numbers.wgsl", "fusing.wgsl" if keeps_fma else "hiding.wgsl"
    template = string.Template("\n\n".join(map(source_file, names)))
    texts = [text for type in _TYPES for text in template.substitute(facts_of(type)).split("\n\n")]
    return {text[3 : text.index("(")]: text for text in texts}


def _table_of_two_over_pi(type: str) -> str:
    """Words of its fraction, after two of zeros."""
    count = (np.finfo(_TYPES[type]).maxexp + 160) // 32
    bits = math.two_over_pi(32 * count)
    words = [bits >> 32 * k & 0xFFFFFFFF for k in reversed(range(count))]
    cases = "".join(f"    case {k}u: {{ return {word:#x}u; }}\n" for k, word in enumerate(words, 2))
    choice = f"  switch word {{\n{cases}    default: {{ return 0u; }}\n  }}"
    return f"fn two_over_pi_{type}(word: u32) -> u32 {{\n{choice}\n}}"


def _expanded(name: str, type: str, dtype: DType) -> str:
    expansion, graph = math.FUNCTIONS[name, dtype], Graph()
    parameters = inspect.signature(expansion).parameters.values()
    given = [f"x{k}" for k, x in enumerate(parameters) if x.default is x.empty]
    names = {graph.node(Node, Op.UNKNOWN, dtype, (), x): x for x in given}
    result = expansion(*names)
    lines: list[str] = []
    for node in reachable([result], names):
        operands = [names[x] for x in node.operands]
        names[node] = own = f"v{len(lines)}"
        if isinstance(node, Const):
            names[node] = literal(node.value, node.dtype, held_as(node))
        elif isinstance(node, Call) and node.op == Op.PATCH:
            rare = f"rare_{node.name}_{held_as(node)}({', '.join(operands[2:])})"
            lines.append(f"var {own} = {operands[1]}; if {operands[0]} {{ {own} = {rare}; }}")
        else:
            lines.append(f"let {own} = {expression(node, operands)};")
    head = f"fn {name}_{type}({', '.join(f'{x}: {type}' for x in given)}) -> {type} {{"
    return "\n  ".join([head, *lines, f"return {names[result]};"]) + "\n}"


@functools.cache
def _definition(function: str, keeps_fma: bool) -> tuple[str, list[str]]:
    """With the functions that it calls."""
    name, _, type = function.rpartition("_")
    if function in _written_by_hand(keeps_fma):
        text = _written_by_hand(keeps_fma)[function]
    elif name == "two_over_pi":
        text = _table_of_two_over_pi(type)
    elif (name, _TYPES[type]) in math.FUNCTIONS:
        text = _expanded(name, type, _TYPES[type])
    else:
        raise UnsupportedError(f"WGSL has no {name} of {_TYPES[type]}")
    return text, _CALLED.findall(text)


def linked(source: str, capabilities: Capabilities) -> str:
    """The entry point of `source` must set `zero`."""
    definitions: dict[str, str] = {}
    pending = _CALLED.findall(source)
    while pending:
        if (function := pending.pop()) not in definitions:
            definitions[function], called = _definition(function, capabilities.keeps_fma)
            pending += called
    text = "\n\n".join([source, _ZERO, *(definitions[name] for name in sorted(definitions))])
    if not capabilities.has_float64 and re.search(r"\bf64\b|\dlf\b", text):
        raise UnsupportedError("the adapter has no float64")
    if not capabilities.has_int64 and re.search(r"\b[iu]64\b|[\da-f]l[iu]\b", text):
        raise UnsupportedError("the adapter has no 64-bit integers")
    return text + "\n"
