"""Builds a distribution's public functions from their standard forms.

A standard form takes the point and the shape parameters as arrays of one floating type. Each
decorator here promotes the arguments and adds `loc` and `scale`, as SciPy has them.
"""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import functrace.numpy as jnp
from functrace import lax
from functrace.core.array import Array
from functrace.numpy._elementwise import inexact

Function = Callable[..., Array]


def _decorator(apply: Function, **defaults: int) -> Callable[[Function], Function]:
    """`apply(form, point, *values of the added parameters)` gives the public result."""
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    added = [inspect.Parameter(name, kind, default=value) for name, value in defaults.items()]

    def decorate(standard: Function) -> Function:
        own = list(inspect.signature(standard).parameters.values())
        signature = inspect.Signature([*own, *added])

        @functools.wraps(standard)
        def public(*args: Any, **kwargs: Any) -> Array:
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            point, *rest = inexact(*bound.args)
            form = lambda point: standard(point, *rest[: len(own) - 1])
            return apply(form, point, *rest[len(own) - 1 :])

        public.__signature__ = signature  # type: ignore[attr-defined]
        return public

    return decorate


def _log_density_with_edge(form: Function, x: Array, loc: Array, scale: Array) -> Array:
    """For a support that begins or ends at 1, which rounding must not take loc + scale across."""
    z = (x - loc) / scale
    return form(z + lax.stop_gradient(jnp.where(x == loc + scale, 1 - z, 0))) - jnp.log(scale)


log_density = _decorator(
    lambda form, x, loc, scale: form((x - loc) / scale) - jnp.log(scale), loc=0, scale=1
)
log_density_with_edge = _decorator(_log_density_with_edge, loc=0, scale=1)
probability = _decorator(lambda form, x, loc, scale: form((x - loc) / scale), loc=0, scale=1)
quantile = _decorator(
    lambda form, q, loc, scale: only(form(q) * scale + loc, (q >= 0) & (q <= 1)), loc=0, scale=1
)
shifted = _decorator(lambda form, k, loc: form(k - loc), loc=0)
promoted = _decorator(lambda form, x: form(x))


def _composed(outer: Callable[[Array], Array], inner: Function, name: str) -> Function:
    @functools.wraps(inner)
    def public(*args: Any, **kwargs: Any) -> Array:
        return outer(inner(*args, **kwargs))

    public.__name__ = public.__qualname__ = name
    public.__doc__ = f"{outer.__name__}({inner.__name__}(...))."
    return public


def exp_of(function: Function) -> Function:
    """`pdf` from `logpdf`, and the like."""
    return _composed(jnp.exp, function, function.__name__.removeprefix("log"))


def log_of(function: Function) -> Function:
    """`logcdf` from `cdf`, and the like."""
    return _composed(jnp.log, function, f"log{function.__name__}")


def only(value: Array, valid: Array) -> Array:
    """NaN where the arguments are not valid."""
    return jnp.where(valid, value, math.nan)


def restricted(log_form: Callable[[Array], Array], x: Array, outside: Array, safe: Any) -> Array:
    """A log density, which is -inf `outside` its support and has no gradient there."""
    return jnp.where(outside, -math.inf, log_form(jnp.where(outside, safe, x)))


def at_least(x: Array, edge: float) -> Array:
    """max(x, edge), with the whole slope at the edge itself."""
    return jnp.where(x < edge, edge, x)


def is_not_count(k: Array) -> Array:
    return (k < 0) | (k > jnp.floor(k))
