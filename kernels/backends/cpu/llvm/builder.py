"""Writing LLVM IR as text, already in SSA form so that no pass has to clean it up."""

import contextlib
import enum
import functools
import itertools
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from functrace.kernels.backends.cpu.machine import UNOPTIMIZED
from functrace.kernels.ir.sizes import Derivation, Size, is_always, varies

_MAX_LOADS = 200  # in a block
_MIN_LINES = 200  # that are worth a module of their own


class Value(NamedTuple):
    """A register or a constant: one `element`, or a vector of `lanes` of them."""

    name: str
    element: str
    lanes: int = 0

    @property
    def type(self) -> str:
        return type_name(self.element, self.lanes)

    def __str__(self) -> str:
        name, element, lanes = self
        return f"<{lanes} x {element}> {name}" if lanes else f"{element} {name}"


Integer = Value | int


def type_name(element: str, lanes: int) -> str:
    return f"<{lanes} x {element}>" if lanes else element


def constant(number: Any, element: str = "i64", lanes: int = 0) -> Value:
    """A number that varies becomes a register, which `Function.take_sizes` then defines."""
    if type(number) is Size and not number.is_pinned:
        return Value(f"%size{number.as_argument((element, lanes))}", element, lanes)
    is_float = element in ("float", "double")
    text = "0x" + struct.pack(">d", number).hex() if is_float else str(int(number))
    return Value(f"splat ({element} {text})" if lanes else text, element, lanes)


def constants(numbers: Iterable[int], element: str) -> Value:
    return _constants(tuple(numbers), element)


@functools.lru_cache(1024)
def _constants(numbers: tuple[int, ...], element: str) -> Value:
    items = [f"{element} {int(number)}" for number in numbers]
    return Value(f"<{', '.join(items)}>", element, len(items))


def _items(vector: Value) -> list[str]:
    """The text of each element of a constant."""
    if vector.name.startswith("splat"):
        return [vector.name.removeprefix("splat (").removesuffix(")")] * vector.lanes
    return vector.name[1:-1].split(", ")


def integer(x: Integer) -> Value:
    return x if isinstance(x, Value) else constant(x)


def _suffix(value: Value) -> str:
    element = {"float": "f32", "double": "f64", "ptr": "p0"}.get(value.element, value.element)
    return f"v{value.lanes}{element}" if value.lanes else element


class Effort(enum.Enum):
    """How hard LLVM works on a function. Results are the same bits at each level."""

    NONE = enum.auto()  # compiles several times sooner, and runs a few times slower
    MODERATE = enum.auto()  # no strength reduction, whose time explodes with a loop's addresses
    HIGH = enum.auto()  # strength reduction of innermost loops
    FULL = enum.auto()


def _hidden(increment: str) -> str:
    """The line that advances a counter, with casts that cost nothing but hide it from analysis."""
    name, instruction = increment.strip().split(" = ")
    return (
        f"  {name}.next = {instruction}\n"
        f"  {name}.bits = bitcast i64 {name}.next to double\n"
        f"  {name} = bitcast double {name}.bits to i64"
    )


class Function:
    """One function, written from top to bottom."""

    def __init__(self, name: str, parameters: Sequence[str], result: str = "void") -> None:
        self.name, self.result = name, result
        self.arguments = [Value(f"%a{i}", element) for i, element in enumerate(parameters)]
        self.declarations: dict[str, str] = {}
        self.lines: list[str] = []
        self.block = "entry"
        self._allocations: list[str] = []
        self._numbers = itertools.count()
        self.effort = Effort.FULL
        # For scalar code that leaves the work to what it calls: roughly, the instructions it runs.
        self.own_work: int | None = None
        # Without mask registers, LLVM packs and unpacks vectors of flags around each logical
        # operation. So those are done on integers of this type, if there is one.
        self.mask_element = ""
        self._masks: dict[Value, Value] = {}
        self._loops = self._loads = 0  # so far, and in this block
        self._increments: list[tuple[int, bool]] = []  # a loop's line, and whether it is innermost

    def text(self) -> str:
        parameters = ", ".join(map(str, self.arguments))
        head = f"define {self.result} @{self.name}({parameters}) nounwind {{"
        lines = list(self.lines)
        for line, is_innermost in self._increments:
            if self.effort == Effort.MODERATE or self.effort == Effort.HIGH and not is_innermost:
                lines[line] = _hidden(lines[line])
        return "\n".join([head, "entry:", *self._allocations, *lines, "}"])

    def take_sizes(self, derivation: Derivation, table: Value, entry: int) -> str:
        """Begin by loading the sizes that the finished function uses, from the address that is in
        an `entry` of `table`. Returns their layout there, as a format of `struct`."""
        body, self.lines, formats = self.lines, [], ""
        start = self.word(table, entry)
        for number, (_, (element, lanes)) in enumerate(derivation.arguments):
            is_float = element in ("float", "double")
            formats += "d" if is_float else "Q"
            x = self.word(start, number, "double" if is_float else "i64")
            x = x if x.element == element else self.cast("fp" * is_float + "trunc", x, element)
            x = self.splat(x, lanes)
            self.do(f"%size{number} = bitcast {x} to {x.type}")
        self._allocations[:0], self.lines = self.lines, body
        return formats

    def fresh(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"

    def do(self, instruction: str) -> None:
        self.lines.append("  " + instruction)

    def emit(self, instruction: str, element: str, lanes: int = 0) -> Value:
        name = f"%v{next(self._numbers)}"
        self.lines.append(f"  {name} = {instruction}")
        return tuple.__new__(Value, (name, element, lanes))  # twice as quick as calling the class

    def binary(self, op: str, a: Integer, b: Integer) -> Value:
        a = integer(a)
        b = b if isinstance(b, Value) else constant(b, a.element, a.lanes)
        if a.element == "i1" and a.lanes and self.mask_element and op in ("and", "or", "xor"):
            return self._as_flags(self.binary(op, self._as_mask(a), self._as_mask(b)))
        return self.emit(f"{op} {a}, {b.name}", "i1" if "cmp" in op else a.element, a.lanes)

    def _as_mask(self, flags: Value) -> Value:
        return self._masks.get(flags) or self.cast("sext", flags, self.mask_element)

    def _as_flags(self, mask: Value) -> Value:
        self._masks[flags := self.binary("icmp slt", mask, 0)] = mask
        return flags

    def keep_as_mask(self, flag: Value) -> None:
        """Widen a flag here, for the code that later makes vectors of it, perhaps in a loop."""
        if self.mask_element and flag not in self._masks and flag.name.startswith("%"):
            self._masks[flag] = self._as_mask(flag)

    def affine(self, *terms: tuple[Integer, int], offset: Integer = 0) -> Value:
        """offset + sum(value * factor)."""
        for value, factor in terms:
            if not is_always(factor, 0):
                term = value if is_always(factor, 1) else self.binary("mul", value, factor)
                offset = term if is_always(offset, 0) else self.binary("add", term, offset)
        return integer(offset)

    def digits(self, number: Value, bases: Sequence[int]) -> list[Value]:
        """`number` in a mixed radix, most significant digit first."""
        digits = []
        for base in bases[:0:-1]:
            digits.append(self.binary("urem", number, base))
            number = self.binary("udiv", number, base)
        return [number, *digits[::-1]][: len(bases)]

    def least(self, a: Integer, b: Integer) -> Value:
        return self.select(self.binary("icmp slt", a, b), integer(a), integer(b))

    def select(self, condition: Value, a: Value, b: Value) -> Value:
        return self.emit(f"select {condition}, {a}, {b}", a.element, a.lanes)

    def cast(self, op: str, x: Value, element: str) -> Value:
        return self.emit(f"{op} {x} to {type_name(element, x.lanes)}", element, x.lanes)

    def shuffle(self, a: Value, lanes: Sequence[int], b: Value | None = None) -> Value:
        if not any(x.name.startswith("%") for x in (a, b or a)):
            # Left to fold a mask itself, LLVM 22 can drop its zeros, and so read past an array.
            items = [*_items(a), *_items(b or a)]
            return Value(f"<{', '.join(items[lane] for lane in lanes)}>", a.element, len(lanes))
        return self.emit(
            f"shufflevector {a}, {b or a}, {constants(lanes, 'i32')}", a.element, len(lanes)
        )

    def splat(self, x: Value, lanes: int) -> Value:
        if x.lanes or not lanes:
            return x
        if not x.name.startswith("%"):
            return Value(f"splat ({x})", x.element, lanes)
        if x.element == "i1" and self.mask_element:
            return self._as_flags(self.splat(self._as_mask(x), lanes))
        type = type_name(x.element, lanes)
        one = self.emit(f"insertelement {type} poison, {x}, i32 0", x.element, lanes)
        return self.emit(
            f"shufflevector {one}, {type} poison, <{lanes} x i32> zeroinitializer", x.element, lanes
        )

    def vector(self, items: Sequence[Value], lanes: int) -> Value:
        """The items in its first lanes, and zeros in the others."""
        element = items[0].element
        vector = constant(0, element, lanes)
        for lane, x in enumerate(items):
            vector = self.emit(f"insertelement {vector}, {x}, i32 {lane}", element, lanes)
        return vector

    def widened(self, x: Value, lanes: int) -> Value:
        """With zeros in the further lanes."""
        return self.shuffle(x, [min(k, x.lanes) for k in range(lanes)], constant(0, *x[1:]))

    def exchanged(self, a: Value, b: Value, bit: int) -> tuple[Value, Value]:
        """Swap the lanes of `a` whose numbers have this bit with those of `b` that lack it."""
        low = [a.lanes + j - bit if j & bit else j for j in range(a.lanes)]
        high = [a.lanes + j if j & bit else j + bit for j in range(a.lanes)]
        return self.shuffle(a, low, b), self.shuffle(a, high, b)

    def transposed(self, rows: Sequence[Value]) -> list[Value]:
        size, rows = len(rows), list(rows)
        for bit in (1 << k for k in range(size.bit_length() - 1)):
            for i in (i for i in range(size) if not i & bit):
                rows[i], rows[i + bit] = self.exchanged(rows[i], rows[i + bit], bit)
        return rows

    def extract(self, x: Value, lane: Integer) -> Value:
        return self.emit(f"extractelement {x}, {integer(lane)}", x.element)

    def any_lane(self, flags: Value) -> Value:
        if not flags.lanes:
            return flags
        return self.binary(
            "icmp ne", self.emit(f"bitcast {flags} to i{flags.lanes}", f"i{flags.lanes}"), 0
        )

    def allocate(self, element: str, count: int) -> Value:
        name = self.fresh("%stack")
        self._allocations.append(f"  {name} = alloca {element}, {constant(count)}, align 64")
        return Value(name, "ptr")

    def at(self, pointer: Value, element: str, index: Integer) -> Value:
        if type(index) is not Value and is_always(index, 0):
            return pointer
        index = integer(index)
        return self.emit(f"getelementptr {element}, {pointer}, {index}", "ptr", index.lanes)

    def load(
        self, pointer: Value, element: str, lanes: int = 0, mask: Value | None = None
    ) -> Value:
        """Lanes that are masked off read nothing and give zero."""
        self._loads += 1
        if mask is None and not pointer.lanes:
            return self.emit(
                f"load {type_name(element, lanes)}, {pointer}, align 1", element, lanes
            )
        zero, mask = constant(0, element, lanes), mask or constant(1, "i1", lanes)
        kind = "gather" if pointer.lanes else "load"
        name = f"llvm.masked.{kind}.{_suffix(zero)}.{_suffix(pointer)}"
        return self.call(name, pointer, _alignment(element), mask, zero, returns=zero)

    def store(self, pointer: Value, x: Value, mask: Value | None = None) -> None:
        if mask is None and not pointer.lanes:
            self.do(f"store {x}, {pointer}, align 1")
        else:
            kind = "scatter" if pointer.lanes else "store"
            name = f"llvm.masked.{kind}.{_suffix(x)}.{_suffix(pointer)}"
            self.call(name, x, pointer, _alignment(x.element), mask or constant(1, "i1", x.lanes))

    def prefetch(self, pointer: Value) -> None:
        """Into the second-level cache. Any address will do, as it never faults."""
        self.call("llvm.prefetch.p0", pointer, *(constant(x, "i32") for x in (0, 2, 1)))

    def first_lanes(self, count: Integer, lanes: int) -> Value | None:
        """A mask of so many lanes, or None if that is all."""
        if isinstance(count, Value) or varies(count):
            limit = self.splat(self.cast("trunc", integer(count), "i32"), lanes)
            return self.binary("icmp slt", constants(range(lanes), "i32"), limit)
        return constants((k < count for k in range(lanes)), "i1") if count < lanes else None

    def load_first(self, pointer: Value, element: str, lanes: int, count: Integer) -> Value:
        return self.load(pointer, element, lanes, self.first_lanes(count, lanes))

    def store_first(self, pointer: Value, x: Value, count: Integer) -> None:
        """A few narrower stores if it can, since a masked one is very slow on some processors."""
        if isinstance(count, Value) or varies(count):
            self.store(pointer, x, self.first_lanes(count, x.lanes))
        else:
            self.store(pointer, x if count == x.lanes else self.shuffle(x, range(count)))

    def table(self, numbers: Sequence[int]) -> Value:
        """The address of some constant words."""
        if any(map(varies, numbers)):
            start = self.allocate("i64", len(numbers))
            for place, number in enumerate(numbers):
                self.store(self.at(start, "i64", place), constant(number))
            return start
        name, words = self.fresh(f"@{self.name}.table"), ", ".join(f"i64 {x}" for x in numbers)
        self.declarations[name] = f"{name} = private constant [{len(numbers)} x i64] [{words}]"
        return Value(name, "ptr")

    def word(self, table: Value, index: Integer, element: str = "ptr") -> Value:
        return self.load(self.at(table, "i64", index), element)

    def call(self, name: str, *arguments: Integer, returns: Value | None = None) -> Value:
        """The result has the type of `returns`."""
        values, type = list(map(integer, arguments)), returns.type if returns else "void"
        self.declarations[name] = f"declare {type} @{name}({', '.join(x.type for x in values)})"
        instruction = f"call {type} @{name}({', '.join(map(str, values))})"
        if returns:
            return self.emit(instruction, returns.element, returns.lanes)
        self.do(instruction)
        return Value("", "void")

    def intrinsic(self, name: str, *arguments: Value) -> Value:
        return self.call(f"llvm.{name}.{_suffix(arguments[0])}", *arguments, returns=arguments[0])

    def start(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self.block, self._loads = label, 0

    def end_long_block(self, address: Value) -> None:
        """Instruction selection takes the square of a block's loads. LLVM would undo a plain jump,
        so this branches on whether the valid `address` is -1."""
        if self._loads > _MAX_LOADS:
            with self.when(self.emit(f"icmp eq {address}, inttoptr (i64 -1 to ptr)", "i1")):
                self.call("llvm.trap")

    def jump(self, label: str) -> None:
        self.do(f"br label %{label}")

    def branch(self, condition: Value, yes: str, no: str) -> None:
        self.do(f"br {condition}, label %{yes}, label %{no}")

    @contextlib.contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        inside, after = self.fresh("then"), self.fresh("after")
        self.branch(condition, inside, after)
        self.start(inside)
        yield
        self.jump(after)
        self.start(after)

    def either(self, condition: Value, *cases: Callable[[], Sequence[Value]]) -> Sequence[Value]:
        """The results of the first case if the condition holds, else those of the second."""
        labels, after, ends = [self.fresh("case") for _ in cases], self.fresh("after"), []
        self.branch(condition, *labels)
        for label, case in zip(labels, cases):
            self.start(label)
            ends.append((case(), self.block))
            self.jump(after)
        self.start(after)
        return self._phis(*ends[0], *ends[1])

    def _phis(
        self, firsts: Sequence[Value], first: str, seconds: Sequence[Value], second: str
    ) -> list[Value]:
        """The values that come from whichever of two blocks ran."""
        return [
            self.emit(f"phi {a.type} [{a.name}, %{first}], [{b.name}, %{second}]", *a[1:])
            for a, b in zip(firsts, seconds, strict=True)
        ]

    def return_if(self, condition: Value, label: str) -> None:
        """Leave by the block `label`, which the caller writes."""
        self.branch(condition, label, onward := self.fresh("onward"))
        self.start(onward)

    def iterate(
        self, initial: Sequence[Value], body: Callable[..., tuple[Value, Sequence[Value]]]
    ) -> Sequence[Value]:
        """Run `again, values = body(*values)` at least once, and return the last values."""
        head, after, before = self.fresh("loop"), self.fresh("after"), self.block
        self._loops += 1
        self.jump(head)
        self.start(head)
        place = len(self.lines)
        self.lines += [""] * len(initial)
        current = [x._replace(name=self.fresh("%v")) for x in initial]
        again, following = body(*current)
        for offset, (x, first, later) in enumerate(zip(current, initial, following, strict=True)):
            sources = f"[{first.name}, %{before}], [{later.name}, %{self.block}]"
            self.lines[place + offset] = f"  {x.name} = phi {x.type} {sources}"
        self.branch(again, head, after)
        self.start(after)
        return following

    def changed_if(
        self, condition: Value, kept: Sequence[Value], body: Callable[[], Sequence[Value]]
    ) -> list[Value]:
        """`body() if condition else kept`."""
        before = self.block
        with self.when(condition):
            made, last = body(), self.block
        return self._phis(kept, before, made, last)

    def unless_zero(
        self, count: int, body: Callable[[], Any], kept: Sequence[Value] = ()
    ) -> Sequence[Value]:
        """`body() if count else kept`, which is decided at run time if the count varies."""
        if varies(count):
            return self.changed_if(self.binary("icmp ne", count, 0), kept, lambda: body() or ())
        return (body() or ()) if count else kept

    def loop(
        self, start: Integer, stop: Integer, step: int, body: Callable[..., Any], *initial: Value
    ) -> Sequence[Value]:
        """`values = body(i, *values)` for i in a range, which must not be empty."""

        def counted(i: Value, *values: Value) -> tuple[Value, Sequence[Value]]:
            loops = self._loops
            following, later = body(i, *values) or (), self.binary("add nuw nsw", i, step)
            if later.type == "i64":
                self._increments.append((len(self.lines) - 1, self._loops == loops))
            return self.binary("icmp slt", later, stop), (later, *following)

        return self.iterate((integer(start), *initial), counted)[1:]


def _alignment(element: str) -> Value:
    return constant({"float": 4, "double": 8}.get(element) or int(element[1:]) // 8, "i32")


def module_text(functions: Sequence[Function]) -> str:
    declarations = {name: text for f in functions for name, text in f.declarations.items()}
    for function in functions:
        declarations.pop(function.name, None)
    return "\n\n".join(["\n".join(declarations.values()), *(f.text() for f in functions)]) + "\n"


def module_texts(functions: Sequence[Function], most: int) -> list[str]:
    """Modules that can be compiled side by side: up to `most` of about equal size, and then one
    for the functions that get no effort."""
    hasty = [f for f in functions if f.effort == Effort.NONE]
    if sum(len(f.lines) for f in hasty) < _MIN_LINES:
        return _even_modules(functions, most)
    others = [f for f in functions if f.effort != Effort.NONE]
    return [*_even_modules(others, most), UNOPTIMIZED + module_text(hasty)]


def _even_modules(functions: Sequence[Function], most: int) -> list[str]:
    count = min(most, len(functions), 1 + sum(len(f.lines) for f in functions) // _MIN_LINES)
    shares: list[list[Function]] = [[] for _ in range(count)]
    sizes = [0] * count
    for function in sorted(functions, key=lambda f: -len(f.lines)):
        lightest = sizes.index(min(sizes))
        shares[lightest].append(function)
        sizes[lightest] += len(function.lines)
    return list(map(module_text, shares))
