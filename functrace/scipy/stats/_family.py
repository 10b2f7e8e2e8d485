"""Builds a distribution's public functions from their standard forms.

A standard form takes the point and the shape parameters as arrays of one floating type. Each
decorator here promotes the arguments and adds `loc` and `scale`, as SciPy has them.
"""

import functools
import inspect
import math
import sys
from collections.abc import Callable
from typing import Any

import functrace.numpy as jnp
from functrace import lax
from functrace.core.array import Array
from functrace.numpy._arguments import named
from functrace.numpy._elementwise import inexact
from functrace.primitives.pointwise import converted
from functrace.primitives.special import log_of_total

Function = Callable[..., Array]


_PLACEMENTS = {
    ("loc", "scale"): "`scale` stretches its standard form, and `loc` then shifts it. ",
    ("loc",): "`loc` shifts it. ",
    (): "",
}


def _described(standard: Function, added: tuple[str, ...]) -> str:
    """Its docstring, then what its module says of the distribution, and the added parameters."""
    own, module = (inspect.getdoc(x) for x in (standard, sys.modules[standard.__module__]))
    return f"{own}\n\n{module}\n{_PLACEMENTS[added]}The arguments broadcast together."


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
            result = apply(form, point, *rest[len(own) - 1 :])
            weak = all(x.weak_type for x in (point, *rest))
            return converted(result, result.dtype, weak) if weak else result

        public.__doc__ = _described(standard, tuple(defaults))
        public.__signature__ = signature  # type: ignore[attr-defined]
        return public

    return decorate


def _log_density(form: Function, x: Array, loc: Array, scale: Array) -> Array:
    """An infinite x is outside every support."""
    offset = x - loc
    standard = lambda offset: form(offset / scale)
    return restricted(standard, offset, jnp.isinf(offset), scale / 2) - jnp.log(scale)


def _log_density_with_edge(form: Function, x: Array, loc: Array, scale: Array) -> Array:
    """For a support that begins or ends at 1, which rounding must not take loc + scale across."""
    snapped = lambda z: form(z + lax.stop_gradient(jnp.where(x == loc + scale, 1 - z, 0)))
    return _log_density(snapped, x, loc, scale)


def _probability(form: Function, x: Array, loc: Array, scale: Array) -> Array:
    """An infinite x, as the end of an interval, is a constant: its slope would be 0 * inf."""
    infinite = jnp.isinf(x)
    z = (jnp.where(infinite, 0, x) - loc) / scale
    return form(jnp.where(infinite, lax.stop_gradient((x - loc) / scale), z))


log_density = _decorator(_log_density, loc=0, scale=1)
log_density_with_edge = _decorator(_log_density_with_edge, loc=0, scale=1)
probability = _decorator(_probability, loc=0, scale=1)
quantile = _decorator(
    lambda form, q, loc, scale: only(form(q) * scale + loc, (q >= 0) & (q <= 1)), loc=0, scale=1
)
shifted = _decorator(lambda form, k, loc: form(k - loc), loc=0)
promoted = _decorator(lambda form, x: form(x))


def tails(tail: Function) -> list[Function]:
    """`cdf`, `sf`, `logcdf` and `logsf`, from a standard `tail(x, ..., complement, logarithm)`."""
    signature = inspect.Signature(list(inspect.signature(tail).parameters.values())[:-2])

    def public(name: str, doc: str, complement: bool, logarithm: bool) -> Function:
        form: Any = named(lambda *operands: tail(*operands, complement, logarithm), name, doc)
        form.__module__, form.__signature__ = tail.__module__, signature
        return probability(form)

    return [
        public("cdf", "P(X <= x).", complement=False, logarithm=False),
        public("sf", "P(X > x).", complement=True, logarithm=False),
        public("logcdf", "log P(X <= x).", complement=False, logarithm=True),
        public("logsf", "log P(X > x).", complement=True, logarithm=True),
    ]


def exp_of(function: Function) -> Function:
    """`pdf` from `logpdf`, and the like."""

    @functools.wraps(function)
    def public(*args: Any, **kwargs: Any) -> Array:
        return jnp.exp(function(*args, **kwargs))

    public.__name__ = public.__qualname__ = function.__name__.removeprefix("log")
    details = (function.__doc__ or "").partition("\n\n")[2]
    public.__doc__ = f"The exponential of `{function.__name__}`.\n\n{details}".strip()
    return public


def vanishing(log_rest: Array, vanishes: Array, base: Array, order: Any) -> Array:
    """exp(log_rest), times base**order where that `vanishes`.

    A mass of 0 may have a slope, which its logarithm of -inf cannot carry.
    """
    most = math.floor(math.log(jnp.finfo(log_rest.dtype).max) / 2)
    rest = jnp.exp(jnp.where(vanishes & (log_rest > most), most, log_rest))
    return rest * jnp.where(vanishes, base, 1) ** jnp.where(vanishes, order, 1)


def mass_of_trials(log_mass: Function, p: Array, successes: Any, failures: Any) -> Array:
    """exp(log_mass(p)), for a mass in proportion to p**successes * (1 - p)**failures."""
    order, other = jnp.where(p == 0, successes, failures), jnp.where(p == 0, failures, successes)
    vanishes = ((p == 0) | (p == 1)) & (order > 0) & (order + other < math.inf)
    k, m = jnp.where(vanishes, successes, 0), jnp.where(vanishes, failures, 0)
    # The rest is free of p, so it is read near the peak, where its logarithm cancels least.
    peak = lax.stop_gradient((abs(k) + 1) / (abs(k) + abs(m) + 2))
    peak = jnp.clip(peak, jnp.finfo(p.dtype).tiny, 1 - jnp.finfo(p.dtype).eps)
    log_rest = log_mass(jnp.where(vanishes, peak, p)) - k * jnp.log(peak) - m * jnp.log1p(-peak)
    base = jnp.where(vanishes, jnp.where(p == 0, p, 1 - p), 0)
    log_rest = log_rest + jnp.where(vanishes, other, 0) * jnp.log1p(-base)
    return vanishing(log_rest, vanishes, base, order)


def certainty(happens: bool, logarithm: bool) -> float:
    """The probability of an event that is sure or impossible, or its logarithm."""
    return (0.0 if happens else -math.inf) if logarithm else float(happens)


def log_probability(p: Array, complement: Array) -> Array:
    """log(p), which near 0 takes its digits from the `complement`, 1 - p."""
    likely = p > 0.5
    near = jnp.log1p(-jnp.where(likely, complement, 0))
    return jnp.where(likely, near, log_of_total(jnp.log, p))


def log1p_square(x: Array) -> Array:
    """log(1 + x**2), also where the square overflows."""
    huge = abs(x) > min(1e17, float(jnp.finfo(x.dtype).max) ** 0.5)
    return jnp.log1p(x * jnp.where(huge, jnp.sign(x), x)) * jnp.where(huge, 2, jnp.ones_like(x))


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
    return (k < 0) | (k > jnp.floor(k)) | (k == math.inf)
