"""The data types of a jaxpr. Users read them, copy them with changes, and build them by hand."""

import contextlib
import dataclasses
import functools
import types
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from typing import Any, NamedTuple

from functrace._jax_compat.linear_util import DebugInfo
from functrace._jax_compat.source_info import SourceInfo
from functrace.core.program import Program
from functrace.core.types import ArrayType


class Effect:
    """Something that an equation does besides giving results."""


Effects = Set[Effect]
no_effects: Effects = frozenset()
# The core keeps all effects in one order, and does not tell kinds apart.
ordered_effects: Effects = frozenset([Effect()])
_NO_CONTEXT = types.SimpleNamespace(manager=contextlib.nullcontext())
_NO_NAMES = DebugInfo("jaxpr", "<unknown>", None, None)


class JaxprTypeError(TypeError):
    """A jaxpr is not well formed."""


class Var:
    """A value that is defined once. Compares by identity."""

    __slots__ = ("aval",)

    def __init__(self, aval: ArrayType) -> None:
        self.aval = aval

    def __repr__(self) -> str:
        return f"Var(id={id(self)}):{self.aval}"


class DropVar(Var):
    """A result that nothing reads."""

    def __repr__(self) -> str:
        return "_"


class Literal:
    """A constant operand."""

    __slots__ = ("aval", "val")

    def __init__(self, val: Any, aval: ArrayType) -> None:
        self.val, self.aval = val, aval

    def __repr__(self) -> str:
        return f"Literal({self.val})"


Atom = Var | Literal


def _given(changes: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in changes.items() if value is not None}


@dataclasses.dataclass(eq=False, repr=False)
class JaxprEqn:
    """`outvars = primitive.bind(*invars, **params)`."""

    invars: list[Atom]
    outvars: list[Var]
    primitive: Any
    params: dict[str, Any]
    effects: Effects = no_effects
    source_info: SourceInfo = SourceInfo()  # noqa: RUF009
    ctx: Any = None

    def __post_init__(self) -> None:
        self.source_info, self.ctx = self.source_info or SourceInfo(), self.ctx or _NO_CONTEXT

    def replace(self, **changes: Any) -> "JaxprEqn":
        """A copy with other values for some fields."""
        return dataclasses.replace(self, **_given(changes))

    def __repr__(self) -> str:
        return _Printer().equation(self, "")


new_jaxpr_eqn = JaxprEqn


def gensym() -> Callable[[ArrayType], Var]:
    """A function that makes a new variable of a given type."""
    return Var


class Origin(NamedTuple):
    """The program behind a traced jaxpr. It takes the constants, and then the arguments."""

    program: Program
    # From the variables for its inputs to the equations and the outputs.
    translate: Callable[[Sequence[Var]], tuple[list[JaxprEqn], list[Atom]]]
    float0_outputs: frozenset[int] = frozenset()  # which the program gives as booleans
    is_expansion: bool = False  # whether it is one primitive of ours, written out in JAX's


class Jaxpr:
    """A function of constants and arguments, as a list of equations."""

    def __init__(
        self,
        constvars: Sequence[Var],
        invars: Sequence[Var],
        outvars: Sequence[Atom],
        eqns: Sequence[JaxprEqn],
        effects: Effects = no_effects,
        debug_info: DebugInfo | None = None,
        is_high: bool = False,
    ) -> None:
        self.constvars, self.invars = list(constvars), list(invars)
        self.effects, self.debug_info, self.is_high = effects, debug_info or _NO_NAMES, is_high
        self._body: tuple[list[JaxprEqn], list[Atom]] | None = list(eqns), list(outvars)
        self._origin: Origin | None = None
        self._traced_inputs: list[Var] = []
        self._as_translated: list[Any] = []

    @classmethod
    def viewing(cls, origin: Origin, constants: int = 0, debug_info: Any = None) -> "Jaxpr":
        """The view of a program whose first inputs are `constants`."""
        inputs = list(map(Var, origin.program.input_types))
        effects = ordered_effects if origin.program.has_effects else no_effects
        self = cls(inputs[:constants], inputs[constants:], (), (), effects, debug_info)
        self._origin, self._body, self._traced_inputs = origin, None, inputs
        return self

    def _translated(self) -> tuple[list[JaxprEqn], list[Atom]]:
        if self._body is None:
            assert self._origin
            self._body = self._origin.translate(self._traced_inputs)
            self._as_translated = list(self._parts())
        return self._body

    @property
    def eqns(self) -> list[JaxprEqn]:
        return self._translated()[0]

    @property
    def outvars(self) -> list[Atom]:
        return self._translated()[1]

    @property
    def in_avals(self) -> list[ArrayType]:
        return [var.aval for var in self.invars]

    @property
    def out_avals(self) -> list[ArrayType]:
        if self._body is None and self._origin and not self._origin.float0_outputs:
            return self._origin.program.output_types
        return [atom.aval for atom in self.outvars]

    def _parts(self) -> Iterator[Any]:
        yield from self.outvars
        for eqn in self.eqns:
            yield from (eqn.primitive, *eqn.invars, *eqn.outvars, *eqn.params.values())
            yield from (x.val for x in eqn.invars if isinstance(x, Literal))

    @property
    def origin(self) -> Origin | None:
        """What this is a view of, unless it was built by hand or has been changed in place."""
        same = lambda now, then: len(now) == len(then) and all(a is b for a, b in zip(now, then))
        if not self._origin or not same(self.constvars + self.invars, self._traced_inputs):
            return None
        if self._body is not None:
            inner = subjaxprs(self)
            if not same(list(self._parts()), self._as_translated) or any(
                not body.origin for body in inner
            ):
                return None
        return self._origin

    def replace(self, **changes: Any) -> "Jaxpr":
        """A copy with other values for some fields."""
        names = "constvars", "invars", "outvars", "eqns", "effects", "debug_info"
        copy = Jaxpr(**{name: getattr(self, name) for name in names} | _given(changes))
        copy._origin, copy._traced_inputs = self._origin, self._traced_inputs
        copy._as_translated = self._as_translated
        return copy

    def pretty_print(self, **options: Any) -> str:
        """The equations, in JAX's notation."""
        return _Printer().jaxpr(self, "")

    __repr__ = pretty_print


class ClosedJaxpr:
    """A jaxpr with the values of its constants.

    One that `make_jaxpr` gave prints as functrace's own program, and has its attributes too.
    """

    def __init__(self, jaxpr: Jaxpr, consts: Sequence[Any]) -> None:
        if len(jaxpr.constvars) != len(consts):
            raise JaxprTypeError(f"The jaxpr has {len(jaxpr.constvars)} constants, not {consts}.")
        self.jaxpr, self.consts = jaxpr, list(consts)

    literals = property(lambda self: self.consts)
    constvars = property(lambda self: self.jaxpr.constvars)
    invars = property(lambda self: self.jaxpr.invars)
    outvars = property(lambda self: self.jaxpr.outvars)
    eqns = property(lambda self: self.jaxpr.eqns)
    in_avals = property(lambda self: self.jaxpr.in_avals)
    out_avals = property(lambda self: self.jaxpr.out_avals)
    effects = property(lambda self: self.jaxpr.effects)
    debug_info = property(lambda self: self.jaxpr.debug_info)
    is_high = property(lambda self: self.jaxpr.is_high)

    @functools.cached_property
    def program(self) -> Program:
        """functrace's own program, as it was traced. Its first inputs are the constants."""
        if not (origin := self.jaxpr.origin):
            raise AttributeError("Only a jaxpr that was traced has a program.")
        return origin.program

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("jaxpr", "program"):
            raise AttributeError(f"This closed jaxpr has no attribute {name!r}.")
        return getattr(self.program, name)

    def map_jaxpr(self, f: Callable[[Jaxpr], Jaxpr]) -> "ClosedJaxpr":
        """The same constants with the jaxpr that `f` makes of this one."""
        return ClosedJaxpr(f(self.jaxpr), self.consts)

    def replace(self, *, jaxpr: Jaxpr | None = None, consts: Any = None) -> "ClosedJaxpr":
        """A copy with another jaxpr or other constants."""
        return ClosedJaxpr(jaxpr or self.jaxpr, self.consts if consts is None else consts)

    def pretty_print(self, **options: Any) -> str:
        """The equations, in JAX's notation."""
        return self.jaxpr.pretty_print()

    def __repr__(self) -> str:
        origin = self.jaxpr.origin
        return repr(origin.program if origin else self.jaxpr)


def jaxprs_in_params(params: Mapping[str, Any]) -> Iterator[Jaxpr]:
    """The jaxprs among an equation's parameters."""
    for value in params.values():
        for item in value if isinstance(value, tuple) else (value,):
            if isinstance(item, (Jaxpr, ClosedJaxpr)):
                yield item if isinstance(item, Jaxpr) else item.jaxpr


def subjaxprs(jaxpr: Jaxpr) -> Iterator[Jaxpr]:
    """The jaxprs among the parameters of its equations, one level down."""
    for eqn in jaxpr.eqns:
        yield from jaxprs_in_params(eqn.params)


def _is_set(value: Any) -> bool:
    """Whether a parameter is worth printing."""
    items = value if isinstance(value, tuple) and value else [value]
    return any(item is not None and item is not False for item in items)


class _Printer:
    def __init__(self) -> None:
        self.names: dict[Var, str] = {}

    def type(self, aval: ArrayType) -> str:
        return aval.str_short(short_dtypes=True)

    def atom(self, atom: Atom) -> str:
        if isinstance(atom, Literal):
            return f"{'[...]' if atom.aval.ndim else atom.val}:{self.type(atom.aval)}"
        if isinstance(atom, DropVar):
            return "_"
        if atom not in self.names:
            number, name = len(self.names), ""
            while number or not name:
                number, digit = divmod(number, 26)
                name = chr(ord("a") + digit) + name
            self.names[atom] = name
        return self.names[atom]

    def typed(self, variables: Sequence[Var]) -> str:
        return " ".join(f"{self.atom(var)}:{self.type(var.aval)}" for var in variables)

    def parameter(self, value: Any, indent: str) -> str:
        if bodies := [self.jaxpr(body, indent) for body in jaxprs_in_params({"": value})]:
            return f"({' '.join(bodies)})" if isinstance(value, tuple) else bodies[0]
        return getattr(value, "__name__", None) or str(value)

    def equation(self, eqn: JaxprEqn, indent: str) -> str:
        operands, results = list(map(self.atom, eqn.invars)), self.typed(eqn.outvars)
        shown = {name: x for name, x in sorted(eqn.params.items()) if _is_set(x)}
        params = " ".join(f"{name}={self.parameter(x, indent)}" for name, x in shown.items())
        call = " ".join([f"{eqn.primitive}[{params}]" if params else str(eqn.primitive), *operands])
        return f"{results} = {call}" if results else call

    def jaxpr(self, jaxpr: Jaxpr, indent: str) -> str:
        lines = [f"{{ lambda {self.typed(jaxpr.constvars)}; {self.typed(jaxpr.invars)}. let"]
        lines += [f"{indent}    {self.equation(eqn, indent + '    ')}" for eqn in jaxpr.eqns]
        outputs = ", ".join(map(self.atom, jaxpr.outvars)) + "," * (len(jaxpr.outvars) == 1)
        return "\n".join([*lines, f"{indent}  in ({outputs}) }}"])
