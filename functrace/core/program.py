"""The IR: an immutable, typed list of equations with no free variables."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from functrace.core.array import Constant
from functrace.core.dtypes import DType
from functrace.core.errors import Source
from functrace.core.primitive import Primitive
from functrace.core.types import ArrayType

Result = TypeVar("Result")


class Var:
    """A value that is defined once, as an input or by an equation. Compares by identity."""

    __slots__ = ("type",)

    def __init__(self, type: ArrayType) -> None:
        self.type = type


class Literal:
    """A scalar constant. Compares by its bits, so 0.0 and -0.0 differ and NaN equals itself."""

    __slots__ = ("array", "bits", "type", "value")

    def __init__(self, value: Any, type: ArrayType, array: Constant | None = None) -> None:
        self.array, self.type = Constant(value, type) if array is None else array, type
        self.value, self.bits = value[()], value.tobytes()

    def __eq__(self, other: object) -> bool:
        same_kind = isinstance(other, Literal) and self.type.dtype == other.type.dtype
        return same_kind and self.bits == other.bits  # type: ignore[attr-defined]

    def __hash__(self) -> int:
        return hash(self.bits)


Atom = Var | Literal


def map_bodies(change: Callable[["Program"], "Program"], params: Mapping[str, Any]) -> Any:
    """The parameters, with `change` applied to each program among them."""
    changed = dict(params)
    for name, value in params.items():
        if isinstance(value, Program):
            changed[name] = change(value)
        elif isinstance(value, tuple) and value and isinstance(value[0], Program):
            changed[name] = tuple(map(change, value))
    return changed


class Equation(NamedTuple):
    """`results = primitive(*operands, **params)`. Parameters are static and hashable."""

    primitive: Primitive
    operands: tuple[Atom, ...]
    results: tuple[Var, ...]
    params: Mapping[str, Any]
    source: Source

    def bodies(self) -> list["Program"]:
        """The programs among the parameters."""
        found: list[Program] = []
        for value in () if self.primitive.is_plain else self.params.values():
            if isinstance(value, Program):
                found.append(value)
            elif isinstance(value, tuple) and value and isinstance(value[0], Program):
                found += value
        return found

    def map_bodies(self, change: Callable[["Program"], "Program"]) -> dict[str, Any]:
        return map_bodies(change, self.params)

    def rebound(self, operands: Iterable[Atom], results: Iterable[Any], **new: Any) -> "Equation":
        """The same operation between other values, and with any `new` parameters."""
        params = {**self.params, **new}
        return Equation(self.primitive, tuple(operands), tuple(results), params, self.source)

    @property
    def has_effects(self) -> bool:
        """Whether it must run even if unused, and in order with others of its kind."""
        for body in () if self.primitive.is_plain else self.bodies():
            if body.has_effects:
                return True
        return self.primitive.has_effects

    def without_effects(self) -> "Equation":
        """This equation less the effects in its bodies, for recomputing its results."""
        if not self.has_effects:
            return self
        return self._replace(params=self.map_bodies(Program.without_effects))


@dataclass(frozen=True, eq=False)
class Program:
    """A pure function from arrays to arrays."""

    inputs: tuple[Var, ...]
    equations: tuple[Equation, ...]
    outputs: tuple[Atom, ...]
    _derived: dict[Hashable, Any] = field(default_factory=dict, repr=False, init=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return Program, (self.inputs, self.equations, self.outputs)  # without compiled code

    @property
    def input_types(self) -> list[ArrayType]:
        return [var.type for var in self.inputs]

    @property
    def output_types(self) -> list[ArrayType]:
        return [atom.type for atom in self.outputs]

    @property
    def has_effects(self) -> bool:
        return self.derive("effects", lambda: any(p.has_effects for p in self.primitives))

    @property
    def bodies(self) -> list["Program"]:
        """Those of its own equations."""
        find = lambda: [x for e in self.equations if not e.primitive.is_plain for x in e.bodies()]
        return self.derive("bodies", find)

    @property
    def primitives(self) -> set[Primitive]:
        """Those that occur here or in any body. They show which passes have nothing to do."""
        own = lambda: {e.primitive for e in self.equations}
        return self.derive("primitives", lambda: own().union(*(x.primitives for x in self.bodies)))

    @property
    def dtypes(self) -> set[DType]:
        """Those of the values here or in any body."""

        def find() -> set[DType]:
            types = {x.type for e in self.equations for x in e.operands + e.results}
            types.update(self.input_types, self.output_types)
            return {type.dtype for type in types}.union(*(x.dtypes for x in self.bodies))

        return self.derive("dtypes", find)

    def without_effects(self) -> "Program":
        """This program less the effects that its outputs do not depend on, at any depth."""

        def build() -> Program:
            kept, _ = needed_equations(self.equations, self.outputs, effects=False)
            return Program(self.inputs, tuple(e.without_effects() for e in kept), self.outputs)

        return self.derive("without effects", build) if self.has_effects else self

    def producers(self) -> dict[Any, Equation]:
        """The equation that defines each variable, the inputs aside."""
        return {var: equation for equation in self.equations for var in equation.results}

    def has(self, key: Hashable, test: Callable[[Equation], bool]) -> bool:
        """Whether an equation here or in any body passes the `test`, which `key` names."""
        within = lambda: any(body.has(key, test) for body in self.bodies)
        return self.derive(key, lambda: any(map(test, self.equations)) or within())

    def uses(self, primitive: Primitive) -> bool:
        return primitive in self.primitives

    def derive(self, key: Hashable, compute: Callable[[], Result]) -> Result:
        """A fact about this program or a rewrite of it, computed once and freed with it."""
        if key not in self._derived:
            self._derived[key] = compute()
        return self._derived[key]

    def check(self) -> None:
        """Raise TypeError unless every variable is defined once, before use, with its type."""
        defined = set(self.inputs)
        if len(defined) != len(self.inputs):
            raise TypeError(f"An input is repeated in:\n{self}")

        def require_defined(atoms: Sequence[Atom]) -> None:
            if any(isinstance(atom, Var) and atom not in defined for atom in atoms):
                raise TypeError(f"A variable is used before it is defined in:\n{self}")

        for equation in self.equations:
            require_defined(equation.operands)
            operand_types = [operand.type for operand in equation.operands]
            expected = equation.primitive.result_types(operand_types, equation.params)
            found = [var.type for var in equation.results]
            if len(found) != len(expected) or not all(map(ArrayType.matches, found, expected)):
                raise TypeError(f"{equation.primitive} gives {expected}, not {found}, in:\n{self}")
            if not defined.isdisjoint(equation.results):
                raise TypeError(f"A result of {equation.primitive} is defined twice in:\n{self}")
            defined.update(equation.results)
            for body in equation.bodies():
                body.check()
            if equation.primitive.is_plain and Program in map(type, equation.params.values()):
                raise TypeError(f"{equation.primitive} has a body, so it must run programs.")
        require_defined(self.outputs)

    def __repr__(self) -> str:
        return _Printer().program(self, "")


class _Printer:
    def __init__(self) -> None:
        self.names: dict[Var, str] = {}

    def atom(self, atom: Atom) -> str:
        if isinstance(atom, Literal):
            return str(atom.value)
        return self.names.setdefault(atom, f"v{len(self.names)}")

    def typed(self, variables: Sequence[Var]) -> str:
        return ", ".join(f"{self.atom(var)}: {var.type}" for var in variables)

    def parameter(self, value: Any, indent: str) -> str:
        if isinstance(value, Program):
            return self.program(value, indent)
        if isinstance(value, tuple) and value and isinstance(value[0], Program):
            return f"({', '.join(self.program(body, indent) for body in value)})"
        return getattr(value, "__name__", None) or str(value)

    def program(self, program: Program, indent: str) -> str:
        lines, inner = [f"program({self.typed(program.inputs)}) {{"], indent + "  "
        for equation in program.equations:
            results = f"{self.typed(equation.results)} = " if equation.results else ""
            arguments = [self.atom(operand) for operand in equation.operands]
            arguments += [f"{k}={self.parameter(v, inner)}" for k, v in equation.params.items()]
            lines.append(f"{inner}{results}{equation.primitive}({', '.join(arguments)})")
        lines.append(f"{inner}return {', '.join(map(self.atom, program.outputs))}")
        return "\n".join([*lines, indent + "}"])


def needed_equations(
    equations: Sequence[Equation], outputs: Sequence[Atom], *, effects: bool = True
) -> tuple[list[Equation], set[Atom]]:
    """The equations that `outputs` (and `effects`) depend on, and every atom that they read."""
    live, kept = set(outputs), []
    for equation in reversed(equations):
        if not live.isdisjoint(equation.results) or effects and equation.has_effects:
            kept.append(equation)
            live.update(equation.operands)
    return kept[::-1], live


def without_dead_code(program: Program) -> Program:
    """DCE: `program` less the equations that nothing needs. Its inputs all stay."""
    kept, _ = needed_equations(program.equations, program.outputs)
    if len(kept) == len(program.equations):
        return program
    return Program(program.inputs, tuple(kept), program.outputs)


def reader_counts(program: Program) -> Counter[Atom]:
    """How often each atom is an operand or an output."""
    return Counter([*program.outputs, *[x for e in program.equations for x in e.operands]])


def last_uses(program: Program) -> list[list[Var]]:
    """Liveness: for each equation, the variables that nothing after it reads."""
    seen, dying = set(program.outputs), []
    for equation in reversed(program.equations):
        dead = []
        for atom in equation.results + equation.operands:
            if type(atom) is Var and atom not in seen:
                seen.add(atom)
                dead.append(atom)
        dying.append(dead)
    return dying[::-1]
