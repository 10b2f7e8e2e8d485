"""How a matmul's microkernel makes the terms of its sums from its operands."""

import enum

from functrace.core.dtypes import DType
from functrace.kernels.backends.cpu.llvm.builder import Function, Value, type_name
from functrace.kernels.backends.cpu.llvm.instructions import element_of
from functrace.kernels.backends.cpu.machine import processor


class Terms(enum.IntEnum):
    """Besides `PLAIN`, the left operand is narrower than the right one and the result.

    In pairs and quads, each 32-bit word of the right operand holds that many consecutive terms.
    """

    PLAIN = 0
    BFLOAT16 = enum.auto()
    FLOAT16 = enum.auto()
    BFLOAT16_PAIRS = enum.auto()
    INT16_PAIRS = enum.auto()
    INT8_QUADS = enum.auto()  # signed on the left, and unsigned on the right

    @property
    def per_word(self) -> int:
        return {Terms.BFLOAT16_PAIRS: 2, Terms.INT16_PAIRS: 2, Terms.INT8_QUADS: 4}.get(self, 1)

    @property
    def is_available(self) -> bool:
        has, is_wide = processor().has, processor().vector_bytes == 64
        return {
            Terms.BFLOAT16_PAIRS: is_wide and has("avx512bf16"),
            Terms.INT16_PAIRS: has("avx2"),
            Terms.INT8_QUADS: has("avx512vnni" if is_wide else "avxvnni"),
        }.get(self, True)

    def left_element(self, dtype: DType) -> str:
        return element_of(dtype) if self == Terms.PLAIN else "i8" if self.per_word == 4 else "i16"

    def left_vector(self, f: Function, place: Value, dtype: DType, lanes: int) -> Value:
        """An element or a word of the left operand, in every lane."""
        if self == Terms.BFLOAT16:  # with a copy in each half of a lane, one shift converts it
            twice = f.splat(f.load(place, "i16"), 2 * lanes)
            return _as(f, f.binary("shl", _as(f, twice, "i32", lanes), 16), "float", lanes)
        if self == Terms.FLOAT16:
            halves = _as(f, f.splat(f.load(place, "i16"), lanes), "half", lanes)
            return f.cast("fpext", halves, "float")
        return f.splat(f.load(place, element_of(dtype)), lanes)

    def added(self, f: Function, total: Value, left: Value, right: Value) -> Value:
        if self.per_word == 1 and total.element == "i32":
            return f.binary("add", total, f.binary("mul", left, right))
        if self.per_word == 1:
            return f.intrinsic("fma", left, right, total)
        bits, lanes = 32 * total.lanes, total.lanes * self.per_word
        if self == Terms.INT8_QUADS:  # LLVM reads this older signature in every release
            return f.call(f"llvm.x86.avx512.vpdpbusd.{bits}", total, right, left, returns=total)
        element = "i16" if self == Terms.INT16_PAIRS else "bfloat"
        pairs = [_as(f, x, element, lanes) for x in (left, right)]
        if self == Terms.BFLOAT16_PAIRS:
            return f.call(f"llvm.x86.avx512bf16.dpbf16ps.{bits}", total, *pairs, returns=total)
        name = "avx2.pmadd.wd" if bits == 256 else "avx512.pmaddw.d.512"
        return f.binary("add", total, f.call(f"llvm.x86.{name}", *pairs, returns=total))


def _as(f: Function, x: Value, element: str, lanes: int) -> Value:
    return f.emit(f"bitcast {x} to {type_name(element, lanes)}", element, lanes)
