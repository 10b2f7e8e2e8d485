"""Functions with a derivative rule of their own: custom_jvp and custom_vjp.

Both become a `custom_call`, whose `rule(primals, tangents)` returns results and their tangents.
The rule of a custom_vjp runs `fwd` and emits a `linear_call` whose transpose is `bwd`.

A rule is Python code that runs only when a derivative is taken. By then the tracers that it closes
over are dead. So each call first rehearses the rule to find them, makes them operands, and lets
the operands stand in for them when the rule runs for real.

Some rules must not run once too often, and the tracers that their closures can reach are taken
instead. One with `symbolic_zeros` may report by a side effect which tangents are zero. The forward
rule of a custom_vjp does all that its function does, such as counting random draws; so where a
derivative is sure to be taken, it is traced at the call, in the function's place.
"""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from functrace.core import dtypes, trees
from functrace.core.array import Array
from functrace.core.axes import NamedAxis, bindings, checked_axes
from functrace.core.conversion import as_array
from functrace.core.errors import ShapeError, entry_point, located
from functrace.core.float0 import is_float0
from functrace.core.primitive import state
from functrace.core.program import Program, Var, without_dead_code
from functrace.core.settings import config
from functrace.core.tracing import Input, Traced, Tracer, interpret, trace
from functrace.core.trees import Tree
from functrace.core.types import ArrayType
from functrace.primitives.calls import custom_call, linear_call
from functrace.primitives.collectives import over_devices
from functrace.primitives.movement import broadcast_to
from functrace.primitives.operators import cast
from functrace.primitives.pointwise import add
from functrace.primitives.replicas import corrected, varying
from functrace.transforms.autodiff.data_flow import will_be_differentiated
from functrace.transforms.autodiff.jvp import Tangents, evaluate_jvp, jvp_program
from functrace.transforms.autodiff.reachable import reachable_tracers
from functrace.transforms.autodiff.symbolic_zeros import (
    CustomVJPPrimal,
    SymbolicZero,
    symbolic_tangent,
    user_tangent,
)
from functrace.transforms.batching.collectives import axis_marks
from functrace.transforms.flags import flagged, presence, present, spread
from functrace.transforms.staging import (
    Staged,
    flatten_result,
    name_of,
    positional_names,
    stage,
    static_arguments,
)
from functrace.transforms.wrappers import Customized

# Rules call other custom functions, whose rules are rehearsed too. A rule that makes a new custom
# function on each run would never end, so there is a limit.
_MAX_REHEARSED = 8
_TRACING_SETTINGS = (
    "default_matmul_precision",
    "default_prng_impl",
    "enable_custom_prng",
    "enable_x64",
    "explicit_x64_dtypes",
    "legacy_prng_key",
    "numpy_dtype_promotion",
    "numpy_rank_promotion",
    "threefry_partitionable",
)


class _Rehearsal(threading.local):
    active = False
    # A rehearsal drops the rules of the functions that it calls. Each program that it does that to
    # captures this tracer, so that jit does not keep it for later calls.
    mark: Array
    functions: list["_CustomFunction"]  # those whose rules this rehearsal has reached
    # Those that the body being traced has called. It has captured what their rules close over, and
    # rehearsing them again at each level would make deep nests slow.
    covered: set["_CustomFunction"] | None = None


_rehearsal = _Rehearsal()


class _Closure:
    """Lets operands stand in for the tracers that a rule closes over."""

    def __init__(self, captured: Sequence[Array]) -> None:
        places = {x.variable: i for i, x in enumerate(captured) if isinstance(x, Tracer)}
        # Inside another rule, the Python code still names the tracers that were replaced there.
        self.constants: dict[Var, Array] = {}
        for dead, living in state.substitutes.items():
            if not isinstance(living, Tracer):
                self.constants[dead] = living
            elif living.variable in places:
                places[dead] = places[living.variable]
        self.places, self.count = places, len(captured)
        # A rule may run after its shard_map has returned. vmap binds its own axis again itself.
        self.axes = tuple(axis for axis in bindings.mapped if axis.of_devices)

    @contextlib.contextmanager
    def bound_to(self, operands: Sequence[Array]) -> Iterator[None]:
        outer = state.substitutes
        mine = {var: operands[place] for var, place in self.places.items()}
        living = {v: x for v, x in mine.items() if not isinstance(x, Tracer) or x.variable is not v}
        state.substitutes = {**outer, **self.constants, **living}
        mapped, bindings.mapped = bindings.mapped, (*bindings.mapped, *self.axes)
        try:
            yield
        finally:
            state.substitutes, bindings.mapped = outer, mapped


@contextlib.contextmanager
def _noting_inner_calls(function: "_CustomFunction") -> Iterator[None]:
    inner: set[_CustomFunction] = set()
    outer, _rehearsal.covered = _rehearsal.covered, inner
    try:
        yield
    finally:
        _rehearsal.covered = outer
    if outer is not None:  # static arguments may bring another closure to each call
        outer.update(inner, [] if function._nondiff else [function])


def _rehearsed(function: "_CustomFunction", call: "_Call", types: Sequence[ArrayType]) -> Traced:
    def rehearse(mark: Array, *primals: Array) -> list[Array]:
        _rehearsal.mark = mark
        function._rehearse(call, primals)
        return []

    _rehearsal.active, _rehearsal.functions = True, []
    try:
        return trace(rehearse, [ArrayType((), dtypes.bool_), *types])
    finally:
        _rehearsal.active = False


def _conform(what: str, values: Any, tree: Tree, types: Sequence[ArrayType]) -> list[Any]:
    """Flatten what a rule returned. None is a zero, and may stand for a whole subtree."""
    try:
        leaves = trees.expand_prefix(values, tree)
        given = trees.leaves(values)
        if len(given) != len(present(leaves)):
            raise ValueError
    except ValueError:
        found = trees.flatten(values)[1]
        raise TypeError(located(f"{what} must have the structure {tree}, not {found}.")) from None
    conformed: list[Array | None] = []
    for position, (leaf, type) in enumerate(zip(leaves, types)):
        if leaf is None or is_float0(leaf):
            conformed.append(None)
            continue
        is_zero = isinstance(leaf, SymbolicZero)
        found_type = leaf.aval if is_zero else as_array(leaf).type
        if found_type.shape != type.shape and not (found_type.weak_type and not found_type.ndim):
            path = trees.leaf_paths(tree)[position]
            raise ShapeError(located(f"{what}{path} must have type {type}, not {found_type}."))
        if is_zero:
            conformed.append(None)
            continue
        value = cast(leaf, type.dtype, type.weak_type)
        conformed.append(_living(broadcast_to(value, type.shape)))
    return conformed


def _only_inexact(tangents: Tangents) -> list[Array | None]:
    return [t if t is not None and t.dtype in dtypes.INEXACT else None for t in tangents]


class _Call:
    """One call of a custom function: its arguments' structure, and its result's."""

    def __init__(
        self, static: Mapping[int, Any], in_tree: Tree, out_tree: Tree, out_types: list[ArrayType]
    ) -> None:
        self.static, self.in_tree = static, in_tree
        self.out_tree, self.out_types = out_tree, out_types
        self.closure = _Closure([])
        # Along these, its backward rule takes and gives whole cotangents: see `replicas`.
        self.checked_axes: tuple[NamedAxis, ...] = ()
        self.forward: Staged | None = None  # the forward rule, if it was traced at the call
        self.settings = [(name, getattr(config, name)) for name in _TRACING_SETTINGS]

    @contextlib.contextmanager
    def resumed(self, operands: Sequence[Array]) -> Iterator[None]:
        """A rule runs later than its call, but with the tracers and the settings of that time."""
        changed = [pair for pair in self.settings if getattr(config, pair[0]) != pair[1]]
        with self.closure.bound_to(operands), contextlib.ExitStack() as settings:
            for pair in changed:
                settings.enter_context(config.override(*pair))
            yield

    def results(self, what: str, values: Any) -> list[Array]:
        return _conform(what, values, self.out_tree, self.out_types)


def _merge(static: Mapping[int, Any], dynamic: Any) -> list[Any]:
    remaining = iter(dynamic)
    return [
        static[i] if i in static else next(remaining) for i in range(len(static) + len(dynamic))
    ]


def _inputs(primals: Sequence[Array]) -> list[Input]:
    return [Input(x.type, x) for x in primals]


def _without_residuals(forward: Staged) -> Staged:
    program, tree = forward.program, forward.tree.child(0)
    body = Program(program.inputs, program.equations, program.outputs[: tree.num_leaves])
    return Staged(without_dead_code(body), forward.captures, tree)


def _jvp_without_effects(
    body: Program, primals: Sequence[Array], tangents: Tangents
) -> tuple[list[Array], list[Array | None]]:
    """They are taken out of the derivative, as the rules of inner calls would bring them back."""
    both, nonzero = jvp_program(body, presence(tangents))
    values = interpret(both.without_effects(), [*primals, *present(tangents)])
    return values[: len(nonzero)], spread(values[len(nonzero) :], nonzero)


class _CustomFunction(Customized):
    _symbolic_zeros = False

    def __init__(
        self,
        fun: Callable[..., Any],
        nondiff_argnums: Sequence[int] = (),
        nondiff_argnames: Sequence[str] = (),
    ) -> None:
        super().__init__(fun)
        self._fun = fun
        names = positional_names(fun) if nondiff_argnames else []
        if unknown := [name for name in nondiff_argnames if name not in names]:
            problem = f"nondiff_argnames has {unknown}, but `{name_of(fun)}` takes {names}."
            raise ValueError(located(problem, "Give a tuple of names of positional arguments."))
        self._nondiff = sorted({*nondiff_argnums, *map(names.index, nondiff_argnames)})

    def _apply_rule(
        self, call: _Call, captured: Sequence[Array], primals: Sequence[Array], tangents: Tangents
    ) -> tuple[Sequence[Array], Tangents]:
        raise NotImplementedError

    def _shown(self, tangents: Tangents, types: Sequence[ArrayType]) -> list[Any]:
        """Tangents or cotangents, in the form that the rule asked for."""
        return list(
            map(symbolic_tangent if self._symbolic_zeros else user_tangent, tangents, types)
        )

    def _may_rehearse(self, call: _Call) -> bool:
        return not self._symbolic_zeros

    def _rehearse(self, call: _Call, primals: Sequence[Array]) -> None:
        if not self._may_rehearse(call):
            for tracer in reachable_tracers(self, call.static, call.in_tree):
                _living(tracer)
            return
        if self in _rehearsal.functions or len(_rehearsal.functions) == _MAX_REHEARSED:
            return
        if _rehearsal.functions and self in (_rehearsal.covered or ()):
            return
        _rehearsal.functions.append(self)
        # A rule that fails here fails again if it is ever needed, and the user sees it then.
        with contextlib.suppress(Exception):
            self._apply_rule(call, [], primals, _only_inexact(primals))

    def _positional(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """Rules take every argument by position, defaults included."""
        try:
            bound = inspect.signature(self._fun, follow_wrapped=False).bind(*args, **kwargs)
        except ValueError:  # a builtin with no signature
            passed = list(kwargs)
        else:
            bound.apply_defaults()
            args, passed = bound.args, [name for name in bound.kwargs if name in kwargs]
        if passed:
            problem = f"`{name_of(self._fun)}` has a custom rule, so {passed} must be positional."
            raise TypeError(located(problem))
        return args

    @entry_point
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        args = self._positional(args, kwargs)
        static = static_arguments("nondiff_argnums", self._nondiff, args) if self._nondiff else {}
        leaves, in_tree = trees.flatten(tuple(x for i, x in enumerate(args) if i not in static))
        primals = [as_array(leaf, f"An argument of `{name_of(self._fun)}`") for leaf in leaves]
        flat = lambda *inputs: self._fun(*_merge(static, in_tree.unflatten(inputs)))
        if state.trace is None:
            return flat(*primals)

        name = f"the custom function `{name_of(self._fun)}`"
        if _rehearsal.active:
            state.trace.atom(_rehearsal.mark)
            results, out_tree = flatten_result(flat(*primals), name)
            self._rehearse(_Call(static, in_tree, out_tree, [x.type for x in results]), primals)
            return out_tree.unflatten(results)

        with _noting_inner_calls(self):
            forward = self._staged_forward(static, in_tree, primals, name)
            body, captured, out_tree = (
                _without_residuals(forward) if forward else stage(flat, _inputs(primals), name)
            )
            call = _Call(static, in_tree, out_tree, body.output_types)
            call.forward = forward
            rehearsal, read = _rehearsed(self, call, [x.type for x in primals])
        known = {x.variable for x in captured if isinstance(x, Tracer)}
        extra = [x for x in read if isinstance(x, Tracer) and x.variable not in known]
        unread = tuple(Var(x.type) for x in extra)
        body = Program(unread + body.inputs, axis_marks(rehearsal) + body.equations, body.outputs)
        call.closure = _Closure(extra + captured)
        rule = functools.partial(self._rule, call, body)
        rule.__name__ = name_of(self._fun)  # type: ignore[attr-defined]
        if call.closure.axes:
            self._meet_devices(call, body, rehearsal)
        return out_tree.unflatten(custom_call(*extra, *captured, *primals, body=body, rule=rule))

    def _staged_forward(
        self, static: Mapping[int, Any], in_tree: Tree, primals: Sequence[Array], name: str
    ) -> Staged | None:
        """A program for (result, residuals), if that is to be traced in the function's place."""
        return None

    def _meet_devices(self, call: _Call, *programs: Program) -> None:
        """Inside shard_map, given what its body and its rule do."""

    def _rule(
        self, call: _Call, body: Program, primals: Sequence[Array], tangents: Tangents
    ) -> tuple[Sequence[Array], Tangents]:
        count = call.closure.count
        results: Sequence[Array]
        terms = []
        if any(presence(tangents[:count])):  # the rule says nothing of closed-over values
            others = [None] * (len(primals) - count)
            has_rule = any(presence(tangents[count:]))  # which then runs the effects
            evaluate = _jvp_without_effects if has_rule and body.has_effects else evaluate_jvp
            results, by_body = evaluate(body, primals, [*tangents[:count], *others])
            terms.append(by_body)
        if any(presence(tangents[count:])):
            with call.resumed(primals):
                results, by_rule = self._apply_rule(
                    call, primals[:count], primals[count:], tangents[count:]
                )
            terms.append(_only_inexact(by_rule))
        sums = [present(parts) for parts in zip(*terms)]
        return results, [functools.reduce(add, parts) if parts else None for parts in sums]


class custom_jvp(_CustomFunction):
    """A function whose forward derivative is given by a rule. Reverse mode transposes that rule.

    >>> @custom_jvp
    ... def square(x):
    ...     return x * x
    >>> @square.defjvp
    ... def square_jvp(primals, tangents):
    ...     return square(*primals), 2 * primals[0] * tangents[0]

    Arguments in `nondiff_argnums` may be any Python value, and go first to the rule.
    """

    _jvp: Callable[..., Any] | None = None

    def defjvp(self, jvp: Callable[..., Any], symbolic_zeros: bool = False) -> Callable[..., Any]:
        """Set the rule `jvp(*nondiff, primals, tangents) -> (result, its tangent)`.

        With `symbolic_zeros`, a tangent that is known to be zero arrives as a `SymbolicZero`.
        """
        self._jvp, self._symbolic_zeros = jvp, symbolic_zeros
        return jvp

    def defjvps(self, *jvps: Callable[..., Any] | None) -> None:
        """Set a rule `(tangent, result, *primals)` for each argument; None is a zero derivative."""
        if self._nondiff:
            raise TypeError(located("defjvps cannot be used with nondiff_argnums."))

        def jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
            if len(jvps) != len(primals):
                problem = f"defjvps got {len(jvps)} rules for {len(primals)} arguments."
                raise TypeError(located(problem, "Give None for one whose derivative is zero."))
            result = self(*primals)
            terms = [rule(t, result, *primals) for rule, t in zip(jvps, tangents) if rule]
            total = lambda *parts: functools.reduce(lambda a, b: a + b, parts)
            return result, trees.map_leaves(total, *terms) if terms else None

        self.defjvp(jvp)

    def _apply_rule(
        self, call: _Call, captured: Sequence[Array], primals: Sequence[Array], tangents: Tangents
    ) -> tuple[Sequence[Array], Tangents]:
        name = f"The jvp rule of `{name_of(self._fun)}`"
        if self._jvp is None:
            raise AttributeError(located(f"{name} is missing.", "Set it with .defjvp(...)."))
        given = self._shown(tangents, [x.type for x in primals])
        unflatten = call.in_tree.unflatten
        pair = self._jvp(*call.static.values(), unflatten(primals), unflatten(given))
        if not isinstance(pair, (tuple, list)) or len(pair) != 2:
            raise TypeError(located(f"{name} must return (result, tangent)."))
        results = call.results(f"{name}: its result", pair[0])
        return results, call.results(f"{name}: its tangent", pair[1])


class custom_vjp(_CustomFunction):
    """A function whose reverse derivative is given by a rule: see `defvjp`.

    Forward mode works too, by transposing the backward rule, provided that it is linear.
    Arguments in `nondiff_argnums` may be any Python value, and go first to the backward rule.

    This passes its argument on, and clips the gradient that comes back:

    >>> clipped = ft.custom_vjp(lambda x: x)
    >>> clipped.defvjp(lambda x: (x, None), lambda saved, g: (jnp.clip(g, -1, 1),))
    >>> ft.grad(lambda x: 5 * clipped(x))(2.0).item()
    1.0
    """

    _pair: tuple[Callable[..., Any], Callable[..., Any]] | None = None
    # `(*nondiff, residuals, tangents) -> the result's tangent`, where `bwd` cannot be transposed.
    _forward_mode: Callable[..., Any] | None = None

    def defvjp(
        self,
        fwd: Callable[..., Any],
        bwd: Callable[..., Any],
        symbolic_zeros: bool = False,
        optimize_remat: bool = False,
    ) -> None:
        """Set `fwd(*args) -> (result, residuals)` and `bwd(*nondiff, residuals, cotangent)`, which
        returns a tuple of one cotangent for each argument.

        With `symbolic_zeros`, each array reaches `fwd` inside a `CustomVJPPrimal`, and a cotangent
        that is known to be zero reaches `bwd` as a `SymbolicZero`.
        """
        self._pair, self._symbolic_zeros = (fwd, bwd), symbolic_zeros

    def _may_rehearse(self, call: _Call) -> bool:
        # Only a rehearsal shows which named axes the rule uses.
        return super()._may_rehearse(call) and bool(call.forward or bindings.mapped)

    def _forward(self, static: Mapping[int, Any], in_tree: Tree, leaves: Sequence[Any]) -> Any:
        assert self._pair
        pair = self._pair[0](*_merge(static, in_tree.unflatten(leaves)))
        if not isinstance(pair, (tuple, list)) or len(pair) != 2:
            problem = f"The forward rule of `{name_of(self._fun)}` must return (result, residuals)."
            raise TypeError(located(problem))
        saved, tree = trees.flatten(pair[1])
        is_array = tuple(isinstance(leaf, Array) for leaf in saved)
        others = [None if flag else leaf for leaf, flag in zip(saved, is_array)]

        def residuals_from(*arrays: Array) -> Any:
            leaves = zip(spread(arrays, is_array), others, is_array)
            return tree.unflatten([x if flag else other for x, other, flag in leaves])

        return pair[0], trees.Partial(residuals_from, *flagged(saved, is_array))

    def _staged_forward(
        self, static: Mapping[int, Any], in_tree: Tree, primals: Sequence[Array], name: str
    ) -> Staged | None:
        # Which tangents are zero, or whether devices share a value, is found out only later.
        must_wait = self._symbolic_zeros or any(axis.of_devices for axis in bindings.mapped)
        if self._pair is None or must_wait or not will_be_differentiated(primals):
            return None
        return stage(lambda *xs: self._forward(static, in_tree, xs), _inputs(primals), name)

    def _meet_devices(self, call: _Call, *programs: Program) -> None:
        if any(program.uses(over_devices) or program.uses(varying) for program in programs):
            call.checked_axes = checked_axes()
        else:  # it knows nothing of devices, so its rule serves for shares, as do those it calls
            call.closure.axes = tuple(x._replace(is_checked=False) for x in call.closure.axes)

    def _apply_rule(
        self, call: _Call, captured: Sequence[Array], primals: Sequence[Array], tangents: Tangents
    ) -> tuple[Sequence[Array], Tangents]:
        name = name_of(self._fun)
        if self._pair is None:
            raise AttributeError(located(f"`{name}` has no vjp rule.", "Set it with .defvjp(...)."))
        bwd = self._pair[1]
        arguments: Sequence[Any] = primals
        if self._symbolic_zeros:
            arguments = list(map(CustomVJPPrimal, primals, presence(tangents)))
        if call.forward:
            program, closed_over, tree = call.forward
            result, saved = tree.unflatten(interpret(program, [*closed_over, *primals]))
        else:
            result, saved = self._forward(call.static, call.in_tree, arguments)
        results = call.results(f"The forward rule of `{name}`: its result", result)
        known, residuals_from = [*captured, *map(_living, saved.args)], saved.func
        in_types, nonzero, count = [x.type for x in primals], presence(tangents), len(captured)
        inexact = [type.dtype in dtypes.INEXACT for type in call.out_types]
        axes, first, second = call.checked_axes, len(known), len(known) + sum(nonzero)
        known += [*flagged(primals, nonzero), *flagged(results, inexact)] if axes else []

        def forward(rule: Any, known: Sequence[Array], tangents: Tangents) -> list[Array]:
            given = call.in_tree.unflatten(self._shown(spread(tangents, nonzero), in_types))
            with call.resumed(known):
                returned = rule(*call.static.values(), residuals_from(*known[count:first]), given)
                return flagged(call.results(f"The tangent of `{name}`", returned), inexact)

        def backward(known: Sequence[Array], cotangents: Tangents) -> Tangents:
            residuals = residuals_from(*known[count:first])
            whole = corrected(cotangents, known[second:], "sum", axes)
            given = self._shown(spread(whole, inexact), call.out_types)
            with call.resumed(known):
                returned = bwd(*call.static.values(), residuals, call.out_tree.unflatten(given))
                returned = tuple(returned) if isinstance(returned, list) else returned
                what = f"The backward rule of `{name}`: its tuple of cotangents"
                found = flagged(_conform(what, returned, call.in_tree, in_types), nonzero)
            return corrected(found, known[first:second], "share", axes)

        backward.__name__ = name
        if self._forward_mode is not None:
            vars(backward)["transposed"] = functools.partial(forward, self._forward_mode)
        if _rehearsal.active:
            backward(known, flagged(results, inexact))
        out_types = tuple(flagged(call.out_types, inexact))
        linear = linear_call(
            *known, *present(tangents), known=len(known), backward=backward, types=out_types
        )
        return results, spread(linear, inexact)


def _living(x: Array) -> Array:
    """A rule may return or save a closed-over tracer as it is, without any primitive seeing it."""
    while isinstance(x, Tracer) and x.variable in state.substitutes:
        x = state.substitutes[x.variable]
    if _rehearsal.active and state.trace:
        state.trace.atom(x)
    return x
