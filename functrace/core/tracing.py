"""Primitives, and the one tracer that records them.

Calling a primitive runs it at once, or appends an equation to the innermost trace. A value from
outside a trace becomes an extra input of its program (a capture), so nested transforms cannot
confuse each other's variables.
"""

import contextlib
import pkgutil
import sys
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from functrace.core import dtypes, nans
from functrace.core.array import (
    ARRAY_CLASS,
    CONCRETE,
    Array,
    ConcreteArray,
    Constant,
    HostArray,
    common_device,
    to_device,
)
from functrace.core.devices import CPU
from functrace.core.eager import Operation, remember, specialized
from functrace.core.errors import (
    LeakedTracerError,
    Source,
    TracedValueError,
    hide_our_frames,
    located,
    origin,
    user_source,
)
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


class Linear(NamedTuple):
    """Stands for an operand that a transpose rule must return the cotangent of."""

    type: ArrayType


@dataclass(eq=False, repr=False)
class Primitive:
    """An operation of the IR, with its rules. A zero tangent or cotangent is None throughout.

    infer(*types, **params): the result's type; raises on bad operands.
    impl(xp, *buffers, **params): the result, computed with NumPy or CuPy. It must not write to
        its operands.
    jvp(tangents, result, *operands, **params): the result's tangent; some tangent is not zero.
        An operation that is `linear` in all of its inexact operands together needs none.
    transpose(cotangent, *operands, **params): a cotangent for each operand that is a `Linear`,
        and None for the others.
    batch(batched, *operands, **params): the result with a leading batch axis. Each operand
        flagged in `batched` has one too, and at least one is flagged.
    decompose(*operands, **params): the same result from simpler primitives, for the compiler; or
        None to decline. A primitive that the compiler can neither lower nor decompose runs
        through `impl`. A `composite` is first offered to the back end, which may do it faster.

    With `multiple_results`, each result, tangent of a result and cotangent above is a list.
    A primitive with `runs_programs` has `impl(*arrays, **params)` return finished arrays.
    """

    name: str
    infer: Callable[..., Any]
    impl: Callable[..., Any]
    jvp: Callable[..., Any] | None = None
    transpose: Callable[..., Any] | None = None
    batch: Callable[..., Any] | None = None
    decompose: Callable[..., Any] | None = None
    composite: bool = False
    linear: bool = False
    pointwise: bool = False
    multiple_results: bool = False
    runs_programs: bool = False
    has_effects: bool = False
    mergeable: bool = True  # whether two equal equations may be computed once
    # By the operands' types and the parameters. Only for a primitive that `is_plain`.
    _inferred: dict[Hashable, ArrayType] = field(default_factory=dict, init=False)
    _operations: dict[Hashable, Callable[[list[Any]], Array]] = field(
        default_factory=dict, init=False
    )

    def __post_init__(self) -> None:
        self.is_plain = not (self.multiple_results or self.runs_programs or self.has_effects)

    def __repr__(self) -> str:
        return self.name

    def __reduce_ex__(self, protocol: Any) -> Any:
        """One of ours goes by name, since the tables of rules know it by its identity."""
        for module_name, module in list(sys.modules.items()):
            if module_name.startswith("functrace."):
                for name, value in list(vars(module).items()):
                    if value is self:
                        return pkgutil.resolve_name, (f"{module_name}:{name}",)
        return super().__reduce_ex__(protocol)

    def __call__(self, *operands: Array, **params: Any) -> Any:
        try:
            results = self.bind(operands, params)
        except Exception as error:
            hide_our_frames(error)
            raise
        return results if self.multiple_results else results[0]

    def result_types(
        self, types: Sequence[ArrayType], params: Mapping[str, Any]
    ) -> list[ArrayType]:
        if not self.is_plain:
            inferred = self.infer(*types, **params)
            return list(inferred) if self.multiple_results else [inferred]
        key = (*types, *params.items())
        type = self._inferred.get(key)
        if type is None:
            remember(self._inferred, key, type := self.infer(*types, **params))
        return [type]

    def bind(self, operands: Sequence[Array], params: Mapping[str, Any]) -> list[Array]:
        """Run or record this primitive. Always returns a list."""
        trace = state.trace
        if trace is not None:
            return trace.record(self, operands, params)
        if not self.is_plain:
            return self._run(operands, params, None)
        parts, buffers = [config.shared_key, config.thread_key], []
        if params:
            parts += params.items()
        for x in operands:
            if type(x) not in CONCRETE:
                return self._run(operands, params, None)
            parts.append(type(x))
            parts.append(x.type)
            buffers.append(x.buffer)
        operation = self._operations.get(key := tuple(parts))
        return self._run(operands, params, key) if operation is None else [operation(buffers)]

    def _run(self, given: Sequence[Array], params: Mapping[str, Any], key: Hashable) -> list[Array]:
        """Run with every check. With a `key`, leave an `Operation` for the calls that repeat it."""
        operands = list(map(require_concrete, given))
        operand_types = [x.type for x in operands]
        types = self.result_types(operand_types, params)
        if self.runs_programs:
            return self.impl(*operands, **params)
        if oversized := [type for type in types if type.nbytes > sys.maxsize]:
            raise MemoryError(located(f"Cannot allocate a {oversized[0]} array."))
        device = common_device(operands, self.name)
        xp, wrap = device.xp, ARRAY_CLASS[device]
        function = specialized(self.impl, xp, operand_types, params)
        if not self.has_effects:
            function = device.retry_on_oom(function)
        if key and not config.debug_nans:
            operation = Operation(function, operands, types[0], device)
            remember(self._operations, key, device.entered(operation.run))
        if device is not CPU:
            operands = [to_device(x, device) for x in operands]

        def compute() -> list[Array]:
            buffers = function(*[x.buffer for x in operands])
            return [
                wrap(xp.asarray(buffer, dtypes.storage(type.dtype)), type)
                for buffer, type in zip(buffers if self.multiple_results else [buffers], types)
            ]

        with np.errstate(all="ignore"):
            results = device.entered(compute)()
        for result in results:
            assert result.buffer.shape == result.type.shape, f"{self} broke its type rule"
        if config.debug_nans:
            device.entered(nans.watch)(self.name, self.pointwise, operands, results)
        return results


class Tracer(Array):
    """The stand-in for an array while a function is traced."""

    __slots__ = ("owner", "variable", "wide")  # `trace` and `var` are methods of arrays

    def __init__(self, trace: "Trace", var: Var) -> None:
        self.owner, self.variable, self.type = trace, var, var.type
        # Where this stands for a Python float or complex: the same value in double precision.
        self.wide: Array | None = None

    def host_value(self, purpose: str, *, discrete: bool = False) -> np.ndarray:
        discrete = discrete or self.dtype not in dtypes.INEXACT
        return _value_of(self, _Request(purpose, self.type, discrete)).host_value(purpose)

    def __deepcopy__(self, memo: Any) -> "Tracer":
        return self

    def __format__(self, specification: str) -> str:
        if not specification:
            return str(self)
        problem = f"A {self.type.as_seen} array cannot be formatted while {self.owner.name} traces."
        remedy = f'Print it when the program runs: debug.print("{{:{specification}}}", x).'
        raise TracedValueError(located(problem, remedy))

    def __repr__(self) -> str:
        return f"Traced<{self.type}>"


class Input(NamedTuple):
    """An input of a trace.

    With a `link` to the caller's value, Python code can branch on what is computed from it. It
    cannot turn a `differentiated` one into a float, as that would silently drop the gradient.
    """

    type: ArrayType
    link: Array | None = None
    differentiated: bool = False


class Traced(NamedTuple):
    """A program whose first inputs stand for `captures`, the outside values that it read."""

    program: Program
    captures: list[Array]


class _State(threading.local):
    trace: "Trace | None" = None
    # A custom rule runs after the traces that it closed over have ended. These take their place.
    substitutes: Mapping[Var, Array] = {}

    def __reduce__(self) -> str:
        return "state"


state = _State()


class Trace:
    """Collects the equations of one function. Subclasses may rewrite them as they arrive."""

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
        self._captured: dict[Any, Var] = {}
        self._values: dict[Var, ConcreteArray] = {}

    def run(
        self, function: Callable[..., Sequence[Array]], inputs: Sequence[ArrayType | Input]
    ) -> Traced:
        """Record `function(*inputs)`, which returns a list of arrays."""
        for spec in inputs:
            spec = spec if isinstance(spec, Input) else Input(spec)
            self.inputs[Var(spec.type)] = spec
        self.source, outer = user_source(), state.trace
        state.trace, self.active = self, True
        try:
            results = function(*[Tracer(self, var) for var in self.inputs])
            outputs = tuple(map(self.atom, results))
            program = Program((*self.captures, *self.inputs), tuple(self.equations), outputs)
            traced = Traced(program, list(self.captures.values()))
        finally:
            # A tracer that outlives its trace must not keep the caller's arrays alive.
            state.trace, self.active = outer, False
            self.inputs, self.captures, self._captured, self._values = {}, {}, {}, {}
        if config.check_programs:
            program.check()
        return traced

    def atom(self, x: Array) -> Atom:
        """What stands for `x` in this trace's equations."""
        key: Any
        if isinstance(x, Tracer):
            if x.owner is self:
                return x.variable
            if x.variable in state.substitutes or not x.owner.active:
                return self.atom(_substitute(x))
            key = x.variable
        elif isinstance(x, HostArray) and not x.type.ndim:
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
        atoms, types = [], []
        for x in operands:
            atom = x.variable if type(x) is Tracer and x.owner is self else self.atom(x)
            atoms.append(atom)
            types.append(atom.type)
        results, tracers = [], []
        for result_type in primitive.result_types(types, params):
            results.append(var := Var(result_type))
            tracers.append(Tracer(self, var))
        source = origin.source or user_source()
        self.equations.append(Equation(primitive, tuple(atoms), tuple(results), params, source))
        return tracers  # type: ignore[return-value]

    def compute(self, var: Var, request: "_Request") -> ConcreteArray:
        """Evaluate just the equations that `var` depends on."""
        if not request.discrete:
            self._refuse_gradient_loss(var, request)
            request = request._replace(discrete=True)
        values, needed, pending = self._values, [], {var} - self._values.keys()
        for equation in reversed(self.equations):
            if not pending:
                break
            if not pending.isdisjoint(equation.results):
                needed.append(equation.without_effects())  # they run with the whole program
                pending.difference_update(equation.results)
                pending.update(x for x in equation.operands if type(x) is Var and x not in values)
        for source in [*self.captures, *self.inputs] if pending else []:
            if source in pending:
                values[source] = _value_of(self._outer_value(source, request), request)
        with suspended():
            for equation in reversed(needed):
                operands = [values[x] if isinstance(x, Var) else x.array for x in equation.operands]
                values.update(zip(equation.results, bind_equation(equation, operands)))
        return values[var]

    def _refuse_gradient_loss(self, var: Var, request: "_Request") -> None:
        smooth = [
            equation
            for equation in self.equations
            if equation.primitive.name != "stop_gradient"
            and any(result.type.dtype in dtypes.INEXACT for result in equation.results)
        ]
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


class _Request(NamedTuple):
    purpose: str
    type: ArrayType
    discrete: bool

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


def _substitute(x: Tracer) -> Array:
    if x.variable in state.substitutes:
        return state.substitutes[x.variable]
    made = next((e.source for e in x.owner.equations if x.variable in e.results), None)
    raise LeakedTracerError(
        located(
            f"A traced {x.type.as_seen} array leaked out of {x.owner.name} and was used later.",
            f"It was made at {made}" if made else f"It was an argument at {x.owner.source}",
            "Return it from the function; do not store it in a global, an attribute or a list.",
        )
    )


def _outside_trace(x: Array) -> ConcreteArray:
    if not isinstance(x, Tracer):
        raise TypeError(located(f"A primitive's operand must be an Array, not {type(x).__name__}."))
    if x.owner.active and x.variable not in state.substitutes:
        return _value_of(x, _Request("Evaluation while tracing", x.type, discrete=False))
    value = _substitute(x)
    return value if isinstance(value, ConcreteArray) else _outside_trace(value)


def require_concrete(x: Array) -> ConcreteArray:
    """`x` for a caller that runs outside any trace. Raises if it is a leaked tracer."""
    return x if isinstance(x, ConcreteArray) else _outside_trace(x)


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
)


def bind_equation(equation: Equation, operands: list[Any]) -> Sequence[Any]:
    return equation.primitive.bind(operands, equation.params)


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
    dying = program.derive("last uses", lambda: last_uses(program))
    outer = origin.source
    try:
        for equation, dead in zip(program.equations, dying):
            origin.source = equation.source
            operands = [
                values[x] if type(x) is Var else literal(x.array)  # type: ignore[union-attr]
                for x in equation.operands
            ]
            values.update(zip(equation.results, step(equation, operands), strict=True))
            for var in dead:
                del values[var]
    finally:
        origin.source = outer
    return [values[x] if isinstance(x, Var) else literal(x.array) for x in program.outputs]
