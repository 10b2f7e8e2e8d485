"""Ordinary differential equations, by Dormand and Prince's 5(4) pair with adaptive steps."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import functrace.numpy as jnp
from functrace import lax, tree
from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.errors import ShapeError, entry_point, located
from functrace.flatten_util import ravel_pytree
from functrace.transforms.autodiff.api import jvp, vjp
from functrace.transforms.autodiff.closures import closure_convert
from functrace.transforms.autodiff.custom_rules import custom_vjp
from functrace.transforms.autodiff.symbolic_zeros import SymbolicZero, custom_vjp_primal_tree_values

__all__ = ["odeint"]

# Each stage's weights of the earlier slopes. The last stage is the step's result.
_STAGES = (
    (1 / 5,),
    (3 / 40, 9 / 40),
    (44 / 45, -56 / 15, 32 / 9),
    (19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729),
    (9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656),
    (35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84),
)
_ERROR = (71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40)


class _Limits(NamedTuple):
    rtol: float
    atol: float
    mxstep: float
    hmax: float


class _State(NamedTuple):
    time: Array
    y: Array
    slope: Array
    step: Array
    attempts: Any


def _combination(weights: Sequence[float], slopes: Sequence[Array]) -> Any:
    return sum(weight * slope for weight, slope in zip(weights, slopes) if weight)


def _attempt(field: Callable[..., Array], limits: _Limits, end: Array, now: _State) -> _State:
    lands = now.step >= end - now.time
    later = jnp.where(lands, end, now.time + now.step)
    h, slopes = later - now.time, [now.slope]
    for weights in _STAGES:
        y = now.y + (h * _combination(weights, slopes)).astype(now.y.dtype)
        slopes.append(field(y, now.time + sum(weights) * h))
    allowed = limits.atol + limits.rtol * jnp.maximum(abs(now.y), abs(y))
    ratio = jnp.sqrt(jnp.mean((abs(h * _combination(_ERROR, slopes)) / allowed) ** 2))
    accepted = ratio <= 1
    # A step that overflowed is tried again, shorter.
    factor = jnp.where(jnp.isfinite(ratio), jnp.clip(0.9 * ratio**-0.2, 0.2, 10), 0.2)
    step = jnp.where(accepted, now.step, jnp.minimum(h, now.step)) * factor.astype(h.dtype)
    step = jnp.where(accepted & lands, jnp.maximum(now.step, h * factor.astype(h.dtype)), step)
    kept = map(functools.partial(jnp.where, accepted), (later, y, slopes[-1]), now)
    return _State(*kept, jnp.minimum(step, limits.hmax), now.attempts + 1)  # type: ignore[call-arg]


def _integrate(field: Callable[..., Any], limits: _Limits, start: Any, times: Array) -> Any:
    """The solution at each of `times` but the first. It is NaN from where the steps give out."""
    y, unravel = ravel_pytree(start)
    flat = lambda y, time: ravel_pytree(field(unravel(y), time))[0].astype(y.dtype)

    def advance(state: _State, end: Array) -> tuple[_State, Any]:
        def going(now: _State) -> Array:
            moves = now.time + now.step > now.time
            return (now.time < end) & moves & (now.attempts < limits.mxstep)

        attempt = functools.partial(_attempt, flat, limits, end)
        state = lax.while_loop(going, attempt, state._replace(attempts=0))
        state = state._replace(y=jnp.where(state.time == end, state.y, math.nan))
        return state, unravel(state.y)

    # The first step is cautious, as nothing is yet known of how fast the field changes.
    span, tiny = times[-1] - times[0], 8 * jnp.finfo(times.dtype).eps * abs(times[0])
    step = jnp.minimum(jnp.maximum(1e-4 * span, tiny), limits.hmax)
    return lax.scan(advance, _State(times[0], y, flat(y, times[0]), step, 0), times[1:])[1]


def _solve(func: Callable[..., Any], limits: _Limits, y0: Any, t: Array, args: Any) -> Any:
    later = _integrate(lambda y, time: func(y, time, *args), limits, y0, t)
    return tree.map(lambda first, rest: jnp.concatenate([first[None], rest]), y0, later)


def _dense(tangents: Any) -> Any:
    fill = lambda x: jnp.zeros(x.shape, x.dtype) if isinstance(x, SymbolicZero) else x
    return tree.map(fill, tangents)


def _forward(func: Callable[..., Any], limits: _Limits, *primals: Any) -> Any:
    y0, t, args = custom_vjp_primal_tree_values(primals)
    ys = _differentiable_solve(func, limits, y0, t, args)
    return ys, (ys, t, args)


def _backward(func: Callable[..., Any], limits: _Limits, saved: Any, cotangents: Any) -> Any:
    """Solve the adjoint equation backwards, with steps that suit it as well as the solution."""
    (ys, t, args), cotangents = saved, _dense(cotangents)

    def field(state: Any, minus_time: Array, *args: Array) -> Any:
        slope, pull_back = vjp(lambda y, args: func(y, -minus_time, *args), state[0], args)
        return tree.map(jnp.negative, slope), *pull_back(state[1])

    def along_flow(y: Any, time: Array, cotangent: Any) -> Array:
        products = tree.map(lambda a, b: (a * b).sum().real, func(y, time, *args), cotangent)
        return jnp.asarray(sum(tree.leaves(products)), t.dtype)

    def retreat(sums: Any, point: Any) -> Any:
        y, cotangent, time, earlier = point
        start = y, tree.map(jnp.add, sums[0], cotangent), sums[1]
        _, *sums = _differentiable_solve(field, limits, start, -jnp.stack([time, earlier]), args)
        return tree.map(lambda x: x[1], tuple(sums)), along_flow(y, time, cotangent)

    y0, first = tree.map(lambda x: x[0], (ys, cotangents))
    points = (*tree.map(lambda x: x[1:], (ys, cotangents)), t[1:], t[:-1])
    zeros = tree.map(jnp.zeros_like, (y0, args))
    (for_y0, for_args), for_times = lax.scan(retreat, zeros, points, reverse=True)
    for_t = jnp.concatenate([-along_flow(y0, t[0], for_y0)[None], for_times])
    return tree.map(jnp.add, for_y0, first), for_t, for_args


def _tangent(func: Callable[..., Any], limits: _Limits, saved: Any, tangents: Any) -> Any:
    """Solve the sensitivity equation beside the solution, with steps that suit both."""
    (ys, t, args), (y0_dot, t_dot, args_dot) = saved, tangents
    moving = {i: dot for i, dot in enumerate(args_dot) if not isinstance(dot, SymbolicZero)}

    def field(state: Any, time: Array, *values: Array) -> Any:
        def slope(y: Any, moved: dict[int, Array]) -> Any:
            return func(y, time, *(moved.get(i, x) for i, x in enumerate(values[: len(args)])))

        primals, dots = {i: values[i] for i in moving}, dict(zip(moving, values[len(args) :]))
        return jvp(slope, (state[0], primals), (state[1], dots))

    def delayed(y_dot: Any, y: Any, time: Array, delay: Array) -> Any:
        return tree.map(lambda a, b: a + (delay * b).astype(a.dtype), y_dot, func(y, time, *args))

    y0, y0_dot = tree.map(lambda x: x[0], ys), _dense(y0_dot)
    solved = lambda y0_dot: _differentiable_solve(
        field, limits, (y0, y0_dot), t, (*args, *moving.values())
    )[1]
    if isinstance(t_dot, SymbolicZero):
        return solved(y0_dot)
    ys_dot = solved(delayed(y0_dot, y0, t[0], -t_dot[0]))
    return lax.map(lambda point: delayed(*point), (ys_dot, ys, t, t_dot))


# Each derivative is another such solve, so errors are controlled at every order.
_differentiable_solve = custom_vjp(_solve, nondiff_argnums=(0, 1))
_differentiable_solve.defvjp(_forward, _backward, symbolic_zeros=True)
_differentiable_solve._forward_mode = _tangent


def _like_state(slope: Any, y: Any) -> Any:
    """`slope` in the structure and types of `y`, whose elements it may hold in other containers."""
    outline = lambda x: (tree.structure(x), [jnp.asarray(a).type for a in tree.leaves(x)])
    if outline(slope) == outline(y):
        return slope
    (given, _), (state, unravel) = ravel_pytree(slope), ravel_pytree(y)
    if given.size not in (1, state.size):
        raise ShapeError(located(f"`func` gave {given.size} slopes for {state.size} elements."))
    if given.dtype in dtypes.COMPLEX and state.dtype not in dtypes.COMPLEX:
        raise TypeError(located("`func` is complex, but `y0` is real.", "Make `y0` complex too."))
    return unravel(jnp.broadcast_to(given, state.shape).astype(state.dtype))


@entry_point
def odeint(
    func: Callable[..., Any],
    y0: Any,
    t: Any,
    *args: Any,
    rtol: float = 1.4e-8,
    atol: float = 1.4e-8,
    mxstep: float = math.inf,
    hmax: float = math.inf,
) -> Any:
    """The solution of `dy/dt = func(y, t, *args)` at the increasing times `t`, from `y0` at `t[0]`.

    `y0` is a pytree, and each of its leaves gains a first axis. Steps are at most `hmax` long. If
    `mxstep` of them do not reach the next time, the solution is NaN from there on. Reverse mode
    solves the adjoint equation, so its memory does not grow with the steps. Forward mode solves the
    sensitivity equation. The two compose, as in `hessian`, and each keeps to `rtol` and `atol`.
    """
    t = jnp.asarray(t)
    if t.ndim != 1 or not t.size or t.dtype not in dtypes.FLOATING:
        raise TypeError(located(f"`t` must be a nonempty vector of floats, not {t.type}."))
    y0 = tree.map(lambda y: jnp.asarray(y, dtypes.to_inexact(jnp.result_type(y))), y0)
    slope = lambda y, time: _like_state(func(y, time, *args), y)
    field, captured = closure_convert(slope, y0, t[0])
    return _differentiable_solve(field, _Limits(rtol, atol, mxstep, hmax), y0, t, tuple(captured))
