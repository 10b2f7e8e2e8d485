"""The tracer, which records a function as a program, and the interpreter, which evaluates one.

A value from outside a trace becomes an extra input of its program (a capture), so nested
transforms cannot confuse each other's variables.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from functrace.core import dtypes
from functrace.core.array import Array, ConcreteArray, Constant, is_on_host
from functrace.core.dependence import detached, passes_tangents, varies
from functrace.core.errors import (
    LeakedTracerError,
    Source,
    TracedValueError,
    located,
    origin,
    user_source,
)
from functrace.core.primitive import Primitive, require_concrete, state
from functrace.core.program import (
    Atom,
    Equation,
    Literal,
    Program,
    Var,
    last_uses,
    needed_equations,
)
from functrace.core.settings import config
from functrace.core.types import ArrayType

_MAX_KEPT = 4096  # elements of a capture that a trace holds on to after its end
_AS_IS = contextlib.nullcontext()
_blank = object.__new__  # filling the slots of an object is quicker than calling its class


class Tracer(Array):
    """The stand-in for an array while a function is traced."""

    __slots__ = ("owner", "variable", "wide")  # `trace` and `var` are methods of arrays

    def __init__(self, trace: "Trace", var: Var) -> None:
        try:
            self.owner, self.variable, self.type = trace, var, var.type
        except AttributeError:  # a user's subclass gives just the type
            self.owner, self.variable, self.type = trace, Var(var), var  # type: ignore[arg-type,assignment]
        # Where this stands for a Python float or complex: the same value in double precision.
        self.wide: Array | None = None

    def host_value(self, purpose: str, *, discrete: bool = False) -> np.ndarray:
        discrete = discrete or self.dtype not in dtypes.INEXACT
        return _value_of(self, _Request(purpose, self.type, discrete)).host_value(purpose)

    def concrete_value(self) -> ConcreteArray:
        if self.owner.active and self.variable not in state.substitutes:
            return _value_of(self, _Request("Evaluation while tracing", self.type, discrete=False))
        return require_concrete(_substitute(self))

    def to_concrete_value(self) -> ConcreteArray | None:
        """Its value without its derivative, or None where that is not known, as under `jit`."""
        return _peek(self, discrete=True)

    def _shown(self) -> ConcreteArray | None:
        return self.to_concrete_value() if _has_value(self) else None

    def __deepcopy__(self, memo: Any) -> "Tracer":
        return self

    def __format__(self, specification: str) -> str:
        if not specification:
            return str(self)
        if (value := self._shown()) is not None:
            return format(value, specification)
        problem = f"A {self.type.as_seen} array cannot be formatted while {self.owner.name} traces."
        remedy = f'Print it when the program runs: debug.print("{{:{specification}}}", x).'
        raise TracedValueError(located(problem, remedy))

    def __str__(self) -> str:
        return repr(self) if (value := self._shown()) is None else str(value)

    def __repr__(self) -> str:
        name = f"Traced<{self.type}>"
        if (value := self._shown()) is None or self.dtype in dtypes.KEYS:
            return name
        values = value.host_value("repr()")
        return f"{name}({np.array2string(values, separator=', ', prefix=name + '(')})"


class Input(NamedTuple):
    """An input of a trace.

    With a `link` to the caller's value, Python code can branch on what is computed from it. It
    cannot turn a `differentiated` one into a float, as that would silently drop the gradient.
    """

    type: ArrayType
    link: Array | None = None
    differentiated: bool = False
    mapped: bool = False  # by vmap
    like: Array | None = None  # with no `link`: it is sharded as the last axes of this array
    variance: frozenset[Any] | None = None  # on a mesh, if neither of those two tells it


def slice_input(stack: Array, mapped: bool = False) -> Input:
    """The input that stands for any slice along the first axis of `stack`."""
    return Input(stack.type.with_shape(stack.shape[1:]), mapped=mapped, like=stack)


class Traced(NamedTuple):
    """A program whose first inputs stand for `captures`, the outside values that it read."""

    program: Program
    captures: list[Array]


# It takes a program, its captures, the way to get an outer array's value, and a purpose.
Evaluator = Callable[[Program, list[Array], Callable[[Array], ConcreteArray], str], ConcreteArray]


class Trace:
    """Collects the equations of one function. Subclasses may rewrite them as they arrive."""

    # Whether a scalar array on the host is a capture, as a traced one is, and not a literal. Users'
    # code may compare the captures of a call with values and of one with tracers.
    captures_scalars = False

    def __init__(
        self, name: str = "a transform", describe: Callable[[int], str] = "number {}".format
    ) -> None:
        """For errors: `name` says who is tracing, and `describe` names an input by position."""
        self.name, self.describe = name, describe
        self.active = False
        self.equations: list[Equation] = []
        self.inputs: dict[Var, Input] = {}
        self.captures: dict[Var, Array] = {}
        self.source: Source | None = None
        # Where the inputs are shards: runs a part of the program on all their devices.
        self.evaluate: Evaluator | None = None
        self._captured: dict[Any, Var] = {}
        self._literals: dict[int, Literal] = {}
        self._values: dict[Var, ConcreteArray] = {}
        self._remains: dict[Var, Any] = {}  # the captures, once the trace has ended
        self._tracers: list[weakref.ref[Any]] | None = None  # if any may be stored for its value

    def has_value_of(self, var: Var) -> bool:
        """Whether the inputs have values, as under `grad` outside `jit`, or this one was kept."""
        if not self.active:
            return var in self._values
        # One input tells the kind of trace. Evaluation still checks each that it needs.
        return bool(self.inputs) and _has_value(next(iter(self.inputs.values())).link)

    def run(
        self, function: Callable[..., Sequence[Array]], inputs: Sequence[ArrayType | Input]
    ) -> Traced:
        """Record `function(*inputs)`, which returns a list of arrays."""
        for spec in inputs:
            spec = spec if isinstance(spec, Input) else Input(spec)
            self.inputs[Var(spec.type)] = spec
            if spec.differentiated and self._tracers is None and _has_value(spec.link):
                self._tracers = []
        stored: dict[Var, ConcreteArray] = {}
        self.source, outer, scopes = user_source(), state.trace, origin.scopes
        if outer and outer.evaluate and all(x.link is not None for x in self.inputs.values()):
            self.evaluate = functools.partial(self._evaluate_in, outer)
        state.trace, self.active, origin.scopes = self, True, ()
        try:
            outputs = tuple(map(self.atom, function(*[Tracer(self, var) for var in self.inputs])))
            program = Program((*self.captures, *self.inputs), tuple(self.equations), outputs)
            traced = Traced(program, list(self.captures.values()))
            if self._tracers and (alive := [x for f in self._tracers if (x := f()) is not None]):
                stored = self._stored_values(alive)
        finally:
            # A tracer that outlives its trace must not keep the caller's large arrays alive.
            self._remains = {var: _reference(x) for var, x in self.captures.items()}
            state.trace, self.active, origin.scopes = outer, False, scopes
            self.inputs, self.captures, self._captured, self._values = {}, {}, {}, stored
            self._literals = {}
            self._tracers, self.describe, self.evaluate = None, str, None  # may hold arguments
        if config.check_programs:
            program.check()
        return traced

    def _stored_values(self, alive: list[Tracer]) -> dict[Var, ConcreteArray]:
        """The values of the tracers that outlive the function and have no tangent.

        They are computed now, since the arguments may soon be freed or donated.
        """
        wanted = detached(self.equations, self.inputs)
        # An enclosing derivative may still reach a float, which is then left as a leak.
        found = {
            x.variable: _peek(x, discrete=x.dtype not in dtypes.INEXACT)
            for x in alive
            if x.variable in wanted
        }
        return {var: value for var, value in found.items() if value is not None}

    def atom(self, x: Array) -> Atom:
        """What stands for `x` in this trace's equations."""
        key: Any
        if isinstance(x, Tracer):
            if x.owner is self:
                return x.variable
            if x.variable in state.substitutes or not x.owner.active:
                return self.atom(_substitute(x))
            key = x.variable
        elif type(x) is Constant and not x.type.ndim:  # its literal keeps it, and so its id
            known = self._literals.get(id(x))
            return known or self._literals.setdefault(id(x), Literal(x.buffer, x.type, x))
        elif is_on_host(x) and not x.type.ndim and not self.captures_scalars:
            return Literal(x.buffer, x.type)
        else:
            key = id(x)
        var = self._captured.get(key)
        if var is None:
            var = self._captured[key] = Var(x.type)
            self.captures[var] = x
        return var

    def record(
        self, primitive: Primitive, operands: Sequence[Array], params: Mapping[str, Any]
    ) -> list[Array]:
        atoms = []
        for x in operands:
            atoms.append(x.variable if type(x) is Tracer and x.owner is self else self.atom(x))
        return self.append(primitive, tuple(atoms), params)

    def append(
        self, primitive: Primitive, atoms: tuple[Atom, ...], params: Mapping[str, Any]
    ) -> list[Array]:
        """Add an equation as it is. Every transform and pass comes here for each one it makes."""
        results, tracers = [], []
        for result_type in primitive.result_types([x.type for x in atoms], params):
            var, tracer = _blank(Var), _blank(Tracer)
            tracer.owner, tracer.variable, tracer.wide = self, var, None
            var.type = tracer.type = result_type
            results.append(var)
            tracers.append(tracer)
        if self._tracers is not None:
            self._tracers += map(weakref.ref, tracers)
        source = origin.source or user_source()
        if origin.scopes:
            source = source._replace(scopes=origin.scopes + source.scopes)
        fields = primitive, atoms, tuple(results), params, source
        self.equations.append(tuple.__new__(Equation, fields))
        return tracers  # type: ignore[return-value]

    def compute(self, var: Var, request: "_Request") -> ConcreteArray:
        """Evaluate just the equations that `var` depends on."""
        values, needed, pending = self._values, [], {var} - self._values.keys()
        for equation in reversed(self.equations):
            if not pending:
                break
            if not pending.isdisjoint(equation.results):
                needed.append(equation.without_effects())  # they run with the whole program
                pending.difference_update(equation.results)
                pending.update(x for x in equation.operands if type(x) is Var and x not in values)
        if request.is_optional and any(map(varies, needed)):
            raise TracedValueError("Only the whole program may run an effect or a collective.")
        evaluate = None if request.is_optional else self.evaluate
        if not request.discrete and any(x.differentiated for x in self.inputs.values()):
            evaluate = None  # the check below must see it
        if evaluate and (any(map(varies, needed)) or not pending.isdisjoint(self.inputs)):
            return self._on_devices(evaluate, var, request)
        if not request.discrete:
            self._refuse_gradient_loss(var, request)
            request = request._replace(discrete=True)
        for source in [*self.captures, *self.inputs] if pending else []:
            if source in pending:
                values[source] = _value_of(self._outer_value(source, request), request)
        with suspended():
            for equation in reversed(needed):
                operands = [values[x] if isinstance(x, Var) else x.array for x in equation.operands]
                values.update(zip(equation.results, bind_equation(equation, operands)))
        return values[var]

    def _on_devices(self, evaluate: Evaluator, var: Var, request: "_Request") -> ConcreteArray:
        needed = needed_equations(self.equations, [var], effects=False)[0]
        equations = tuple(equation.without_effects() for equation in needed)
        part = Program((*self.captures, *self.inputs), equations, (var,))
        value_of = lambda x: _value_of(x, request)
        return evaluate(part, list(self.captures.values()), value_of, request.purpose)

    def _evaluate_in(
        self, outer: "Trace", part: Program, captures: list[Array], value_of: Any, purpose: str
    ) -> ConcreteArray:
        """As under `grad` in the body of a shard_map, whose trace can run `part` on its devices."""
        inner, state.trace = state.trace, outer
        try:
            (x,) = interpret(part, [*captures, *(x.link for x in self.inputs.values())])
        finally:
            state.trace = inner
        return value_of(x)

    def constant_value(self, var: Var) -> ConcreteArray | None:
        """After the trace has ended: the value of `var`, if no input had any part in it.

        Code that fills a cache under grad or vmap leaves such tracers behind.
        """
        if var not in self._values:
            needed, read = needed_equations(self.equations, [var], effects=False)
            made = {result for equation in needed for result in equation.results}
            sources = [x for x in read if type(x) is Var and x not in made]
            known = [_constant(self._remains.get(source)) for source in sources]
            if any(x is None for x in known) or any(map(varies, needed)):
                return None
            with suspended():
                (value,) = interpret(Program(tuple(sources), tuple(needed), (var,)), known)
            self._values[var] = value
        return self._values[var]

    def _refuse_gradient_loss(self, var: Var, request: "_Request") -> None:
        smooth = list(filter(passes_tangents, self.equations))
        _, sources = needed_equations(smooth, [var], effects=False)
        for position, (source, spec) in enumerate(self.inputs.items()):
            if source in sources and spec.differentiated:
                raise TracedValueError(
                    located(
                        f"{request.purpose} would drop the gradient of a {request.type} array.",
                        f"It depends on the argument {self.describe(position)} "
                        f"({spec.type.as_seen}), which {self.name} differentiates.",
                        "Use functrace.numpy in place of NumPy or math, return the value with "
                        "has_aux=True, or apply lax.stop_gradient to it first.",
                    )
                )
        for source in [*self.captures, *self.inputs]:
            if source in sources and source.type.dtype in dtypes.INEXACT:
                _value_of(self._outer_value(source, request), request)

    def _outer_value(self, source: Var, request: "_Request") -> Array:
        value = self.captures[source] if source in self.captures else self.inputs[source].link
        if value is None:
            argument = self.describe(list(self.inputs).index(source))
            raise TracedValueError(
                located(
                    f"{request.purpose} needs the value of a {request.type} array, "
                    f"but {self.name} traces without values.",
                    f"It depends on the argument {argument} ({source.type.as_seen}).",
                    f"{request.remedy}, or make the argument static with jit's static_argnums.",
                )
            )
        return value


def _has_value(x: Array | None) -> bool:
    return x.owner.has_value_of(x.variable) if isinstance(x, Tracer) else x is not None


def _peek(x: Tracer, discrete: bool) -> ConcreteArray | None:
    """The value of `x` if it is known. Looking runs no effect, and does not stop at a NaN."""
    try:
        with config.override("debug_floats", False) if config.debug_floats else _AS_IS:
            return _value_of(x, _Request("A look", x.type, discrete, is_optional=True))
    except (TracedValueError, LeakedTracerError):
        return None


def _reference(x: Array) -> Any:
    return x if type(x) is Tracer or x.type.size <= _MAX_KEPT else weakref.ref(x)


def _constant(reference: Any) -> ConcreteArray | None:
    x = reference() if isinstance(reference, weakref.ref) else reference
    if isinstance(x, Tracer):
        return None if x.owner.active else x.owner.constant_value(x.variable)
    return x


class _Request(NamedTuple):
    purpose: str
    type: ArrayType
    discrete: bool
    is_optional: bool = False

    @property
    def remedy(self) -> str:
        if "NumPy" in self.purpose or self.purpose == "float()":
            return "Use functrace.numpy in place of NumPy or math, also for an array to be indexed"
        if "bool()" in self.purpose:
            return "Branch with lax.cond(...), select with numpy.where(...)"
        return "Keep shapes fixed with numpy.where(...) or `size=`, loop with lax.fori_loop(...)"


def _value_of(x: Array, request: _Request) -> ConcreteArray:
    if isinstance(x, ConcreteArray):
        return x
    assert isinstance(x, Tracer)
    if x.variable in state.substitutes or not x.owner.active:
        return _value_of(_substitute(x), request)
    return x.owner.compute(x.variable, request)


def value_without_derivative(x: Array, purpose: str) -> ConcreteArray:
    """The value of `x`. If that is not known, an error names the `purpose`."""
    return _value_of(x, _Request(purpose, x.type, discrete=True))


def _substitute(x: Tracer) -> Array:
    if x.variable in state.substitutes:
        return state.substitutes[x.variable]
    if (value := x.owner.constant_value(x.variable)) is not None:
        return value
    made = next((e.source for e in x.owner.equations if x.variable in e.results), None)
    raise LeakedTracerError(
        located(
            f"A traced {x.type.as_seen} array leaked out of {x.owner.name} and was used later.",
            f"It was made at {made}" if made else f"It was an argument at {x.owner.source}",
            "Return it from the function; do not store it in a global, an attribute or a list.",
        )
    )


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Run primitives at once, although a trace is in progress."""
    outer, state.trace = state.trace, None
    try:
        yield
    finally:
        state.trace = outer


def trace(function: Callable[..., Sequence[Array]], inputs: Sequence[ArrayType | Input]) -> Traced:
    """Record a function from arrays to a list of arrays."""
    return Trace().run(function, inputs)


def trace_closed(
    function: Callable[..., Sequence[Array]],
    inputs: Sequence[ArrayType | Input],
    recorder: Trace | None = None,
) -> Program:
    """Record a function that reads no tracer but its arguments. Its constants are embedded."""
    program, captures = (recorder or Trace()).run(function, inputs)
    if not captures:
        return program
    source = user_source()
    constants = [
        Equation(constant, (), (var,), {"value": Embedded(require_concrete(x))}, source)
        for var, x in zip(program.inputs, captures)
    ]
    inputs_left = program.inputs[len(captures) :]
    return Program(inputs_left, (*constants, *program.equations), program.outputs)


@dataclass(frozen=True, eq=False)
class Embedded:
    """An array as the parameter of an equation."""

    array: ConcreteArray

    def __repr__(self) -> str:
        return str(self.array.type)


constant = Primitive(
    "constant",
    infer=lambda *, value: [value.array.type],
    impl=lambda *, value: [value.array],
    multiple_results=True,
    runs_programs=True,
    native=True,
    cost=0,
)


def bind_equation(equation: Equation, operands: list[Any]) -> Sequence[Any]:
    return equation.primitive.apply(operands, equation.params)


def interpret(
    program: Program,
    arguments: Sequence[Any],
    step: Callable[[Equation, list[Any]], Sequence[Any]] = bind_equation,
    literal: Callable[[Constant], Any] = lambda array: array,
) -> list[Any]:
    """Walk a program forwards. By default this evaluates it, at once or into the current trace.

    A transform passes its own kind of value as `arguments`, a `step` that maps an equation's
    operands to its results, and the way to make such a value from a `literal`.
    """
    values = dict(zip(program.inputs, arguments, strict=True))
    # Under a trace, the values hold no memory.
    is_eager = state.trace is None
    dying = program.derive("last uses", lambda: last_uses(program)) if is_eager else repeat(())
    outer = origin.source
    try:
        for equation, dead in zip(program.equations, dying):
            origin.source, operands = equation.source, []
            for x in equation.operands:
                operands.append(values[x] if type(x) is Var else literal(x.array))  # type: ignore[union-attr]
            results = step(equation, operands)
            if len(equation.results) == 1:
                (values[equation.results[0]],) = results
            else:
                values.update(zip(equation.results, results, strict=True))
            results = ()
            for var in dead:
                del values[var]
    finally:
        origin.source = outer
    return [values[x] if isinstance(x, Var) else literal(x.array) for x in program.outputs]
