"""The regularized incomplete gamma and beta functions, their complements, and their logarithms.

The primitives work in float64, to the accuracy that `digits` names. Eagerly they come from SciPy
or CuPy, except where those lose digits or underflow.
"""

import math
from collections.abc import Callable
from typing import Any, NoReturn

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.dtypes import FLOATING
from functrace.core.errors import located
from functrace.core.nans import as_one_operation
from functrace.core.primitive import Rule
from functrace.core.settings import config
from functrace.primitives.control import any_active
from functrace.primitives.elementary import exp, expm1, log, log1p, special
from functrace.primitives.operators import where
from functrace.primitives.pointwise import converted, pointwise
from functrace.primitives.stirling import doubled, log_beta_density, log_gamma_density
from functrace.primitives.tails import Tail, beta_tail, digits_of, gamma_tail

_DOUBLE = frozenset([dtypes.float64])
_LIBRARY_SHAPES = 1e5  # past this their series may stop too soon
_LIBRARY_LEAST = 1e-290


def _library_impl(xp: Any, *buffers: Any, complement: bool) -> Any:
    name = "gammainc" if len(buffers) == 2 else "betainc"
    return special(f"{name}c" if complement else name)(xp, *buffers)


def _trusted_impl(xp: Any, *buffers: Any, complement: bool, logarithm: bool) -> Any:
    """The library's result, or NaN where that is not to be trusted."""
    result = _library_impl(xp, *buffers, complement=complement)
    if logarithm:
        other = _library_impl(xp, *buffers, complement=not complement)
        plain = xp.log(xp.where(result < _LIBRARY_LEAST, math.nan, result))
        result = xp.where(result > 0.5, xp.log1p(-other), plain)
    for shape in buffers[:-1]:
        result = xp.where(shape > _LIBRARY_SHAPES, math.nan, result)
    return result


def _function(name: str, tail: Callable[..., Tail], *jvp: Rule) -> Callable[..., Array]:
    """A function of the shape parameters and then x."""
    trusted = pointwise(name, _DOUBLE, _trusted_impl, exact=True)

    def expansion(*operands: Array, digits: float, complement: bool, logarithm: bool) -> Array:
        upper, size = tail(digits, *operands)
        if not logarithm:
            return where(upper == complement, exp(size), 0 - expm1(size))
        other = where(size < -1, log1p(-exp(size)), log(-expm1(size)))
        return where(upper == complement, size, other)

    def mended(*operands: Array, digits: float, **form: bool) -> list[Array]:
        result = trusted(*operands, **form)
        if any_active(doubtful := result != result):
            result = where(doubtful, expansion(*operands, digits=digits, **form), result)
        return [result]

    def eager(*operands: Array, **form: Any) -> list[Array]:
        if config.debug_floats:  # a NaN on the way is no fault
            return as_one_operation(mended, operands, form)
        return mended(*operands, **form)

    rules: Any = {"exact": True, "runs_programs": True, "decompose": expansion}
    primitive = pointwise(name, _DOUBLE, eager, jvp, **rules)

    def function(*operands: Array, complement: bool = False, logarithm: bool = False) -> Array:
        if (dtype := operands[0].dtype) not in FLOATING:
            raise TypeError(located(f"{name} does not accept {dtype}."))
        form = {"digits": digits_of(operands[0]), "complement": complement, "logarithm": logarithm}
        weak = all(x.weak_type for x in operands)
        return converted(primitive(*map(doubled, operands), **form), dtype, weak)

    return function


def _slope_in_x(
    out: Array, log_density: Array, slope: Array, bend: Array, span: Array, **form: Any
) -> Array:
    """The log density has the derivatives slope / span and -bend / span**2."""
    if form["logarithm"]:
        # Two huge logarithms would cancel. By then the tail's asymptotic series is as good.
        far = out < -1e5
        slope, span = where(far, slope, 1), where(far, span, 1)
        asymptotic = where(span == 0, math.inf, abs(slope + where(far, bend, 0) / slope) / span)
        size = where(far, asymptotic, exp(where(far, 0, log_density - out)))
    else:
        size = exp(log_density)
    return -size if form["complement"] else size


def _gamma_jvp_a(t: Array, out: Array, a: Array, x: Array, **form: Any) -> Array:
    # At a = 0 the slope is its limit from above.
    (upper, size), slope = gamma_tail(form["digits"], where((a == 0) & (x > 0), a + 1e-30, a), x)
    own = upper == form["complement"]
    if form["logarithm"]:
        return t * where(own, slope, exp(size) * slope / expm1(where(own, -1, size)))
    return t * (exp(size) * where(own, slope, -slope))


def _gamma_jvp_x(t: Array, out: Array, a: Array, x: Array, **form: Any) -> Array:
    edge = (x == math.inf) | (a == math.inf)
    a, x = where(edge, 1, a), where(edge, 1, x)
    slope = _slope_in_x(out, log_gamma_density(x, a), (a - x) - 1, a - 1, x, **form)
    return t * where(edge, 0, slope)


def _beta_jvp_x(t: Array, out: Array, a: Array, b: Array, x: Array, **form: Any) -> Array:
    left, right = (a - 1) * (1 - x), (b - 1) * x
    shape = left - right, left * (1 - x) + right * x, x * (1 - x)
    return t * _slope_in_x(out, log_beta_density(x, a, b), *shape, **form)


def _no_parameter_derivative(*_: Any, **form: Any) -> NoReturn:
    problem = "betainc(a, b, x) has a derivative in x only, not in a or b."
    raise ValueError(located(problem, "Apply lax.stop_gradient to a and b."))


igamma = _function("igamma", lambda *xs: gamma_tail(*xs)[0], _gamma_jvp_a, _gamma_jvp_x)
betainc = _function("betainc", beta_tail, *[_no_parameter_derivative] * 2, _beta_jvp_x)
