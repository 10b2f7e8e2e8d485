"""Check derivatives against central differences."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from functrace.core import dtypes, trees
from functrace.core.conversion import as_array
from functrace.primitives.operators import cast
from functrace.transforms.autodiff.api import jvp, vjp

__all__ = ["check_grads", "check_jvp", "check_vjp"]

Tolerance = float | Mapping[Any, float] | None  # a mapping has one for each element type
# For each width in bytes: the step of a difference, and the error that it leaves.
_STEP = {2: 2.0**-4, 4: 2.0**-9, 8: 2.0**-20}
_TOLERANCE = {2: 1e-1, 4: 2e-3, 8: 1e-5}


def _is_inexact(leaf: Any) -> bool:
    return getattr(leaf, "dtype", None) != dtypes.float0 and as_array(leaf).dtype in dtypes.INEXACT


def _wide(leaf: Any) -> np.ndarray:
    values = np.asarray(leaf)
    return values.astype(np.complex128 if values.dtype.kind == "c" else np.float64)


def _wide_leaves(tree: Any) -> list[np.ndarray]:
    return [_wide(leaf) for leaf in trees.leaves(tree) if _is_inexact(leaf)]


def _narrowest(tree: Any) -> int:
    types = [as_array(leaf).dtype for leaf in trees.leaves(tree) if _is_inexact(leaf)]
    return min((dtypes.to_real(dtype).itemsize for dtype in types), default=8)


def _direction(tree: Any, seed: int) -> Any:
    """A random tangent or cotangent for `tree`."""
    rng = np.random.default_rng(seed)

    def draw(leaf: Any) -> Any:
        if not _is_inexact(leaf):
            return np.zeros(np.shape(leaf), dtypes.float0)
        x = as_array(leaf)
        real, imaginary = rng.standard_normal((2, *x.shape))
        return cast(real + 1j * imaginary if x.dtype in dtypes.COMPLEX else real, x.dtype)

    return trees.map_leaves(draw, tree)


def _difference(
    f: Callable[..., Any], args: tuple[Any, ...], tangents: Any, eps: float | None
) -> list[np.ndarray]:
    step = eps or _STEP[_narrowest(args)]

    def at(offset: float) -> list[np.ndarray]:
        moved = lambda x, t: x + offset * t if _is_inexact(x) else x
        return _wide_leaves(f(*trees.map_leaves(moved, args, tangents)))

    return [(after - before) / (2 * step) for after, before in zip(at(step), at(-step))]


def _tolerance(given: Tolerance, width: int) -> float:
    if isinstance(given, Mapping):
        fits = lambda dtype: dtype in dtypes.INEXACT and dtypes.to_real(dtype).itemsize == width
        given = max((x for spec, x in given.items() if fits(np.dtype(spec))), default=None)
    return _TOLERANCE[width] if given is None else given


def _assert_close(
    found: Sequence[Any],
    expected: Sequence[Any],
    width: int,
    atol: Tolerance,
    rtol: Tolerance,
    message: str,
    value: Any,
) -> None:
    has_nan = any(np.isnan(x).any() for x in _wide_leaves(value))  # else NaN is no agreement
    atol, rtol = (_tolerance(given, width) for given in (atol, rtol))
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol, atol, equal_nan=has_nan, err_msg=message)


def check_jvp(
    f: Callable[..., Any],
    f_jvp: Callable[..., Any],
    args: Sequence[Any],
    atol: Tolerance = None,
    rtol: Tolerance = None,
    eps: float | None = None,
    err_msg: str = "",
) -> None:
    """Assert that `f_jvp(args, tangents)` gives the value of `f` and its central difference.

    `atol`, `rtol` and `eps` are as in `check_grads`. `err_msg` goes into the message of a failure.
    """
    args = tuple(args)
    tangents = _direction(args, seed=0)
    value, tangent = f_jvp(args, tangents)
    close = functools.partial(
        _assert_close, width=_narrowest((args, value)), atol=atol, rtol=rtol, value=value
    )
    close(_wide_leaves(value), _wide_leaves(f(*args)), message=f"{err_msg} value")
    close(_wide_leaves(tangent), _difference(f, args, tangents, eps), message=f"{err_msg} tangent")


def check_vjp(
    f: Callable[..., Any],
    f_vjp: Callable[..., Any],
    args: Sequence[Any],
    atol: Tolerance = None,
    rtol: Tolerance = None,
    eps: float | None = None,
    err_msg: str = "",
) -> None:
    """Assert that the pullback of `f_vjp(*args)` satisfies <J v, w> = <v, J^T w>.

    J v is a central difference of `f`. `atol`, `rtol` and `eps` are as in `check_grads`. `err_msg`
    goes into the message of a failure.
    """
    args = tuple(args)
    value, pull_back = f_vjp(*args)
    tangents, cotangents = _direction(args, seed=0), _direction(value, seed=1)
    close = functools.partial(
        _assert_close, width=_narrowest((args, value)), atol=atol, rtol=rtol, value=value
    )
    close(_wide_leaves(value), _wide_leaves(f(*args)), message=f"{err_msg} value")
    dot = lambda xs, ys: sum(np.sum(x * y).real for x, y in zip(xs, ys, strict=True))
    backward = dot(_wide_leaves(tangents), _wide_leaves(pull_back(cotangents)))
    forward = dot(_difference(f, args, tangents, eps), _wide_leaves(cotangents))
    close([backward], [forward], message=f"{err_msg} cotangent")


def check_grads(
    f: Callable[..., Any],
    args: Sequence[Any],
    order: int,
    modes: Sequence[str] = ("fwd", "rev"),
    atol: Tolerance = None,
    rtol: Tolerance = None,
    eps: float | None = None,
) -> None:
    """Assert that derivatives of `f` at `args`, up to `order`, agree with central differences.

    Every sequence of the given `modes` is tried. The default step and tolerances follow the
    narrowest floating type among the arguments and results. `atol` and `rtol` replace the
    tolerances, and `eps` the step. A mismatch raises AssertionError.
    """
    if not modes or not set(modes) <= {"fwd", "rev"}:
        raise ValueError(f"modes must hold 'fwd', 'rev' or both, not {modes!r}.")
    args = tuple(args)

    def check(g: Callable[..., Any], order: int, name: str) -> None:
        if "fwd" in modes:
            check_jvp(g, functools.partial(jvp, g), args, atol, rtol, eps, f"jvp of {name}")
            if order > 1:
                tangents = _direction(args, seed=2)
                pushed = lambda *xs: _inexact_only(jvp(g, xs, tangents)[1])
                check(pushed, order - 1, f"jvp of {name}")
        if "rev" in modes:
            check_vjp(g, functools.partial(vjp, g), args, atol, rtol, eps, f"vjp of {name}")
            if order > 1:
                cotangents = _direction(g(*args), seed=3)
                pulled = lambda *xs: _inexact_only(vjp(g, *xs)[1](cotangents))
                check(pulled, order - 1, f"vjp of {name}")

    check(f, order, "f")


def _inexact_only(tree: Any) -> list[Any]:
    return list(filter(_is_inexact, trees.leaves(tree)))
