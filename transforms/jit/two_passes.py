"""Reverse mode as two functions that are compiled apart."""

from collections.abc import Callable, Sequence
from typing import Any

from functrace.transforms.autodiff.api import choose_arguments, vjp
from functrace.transforms.jit.api import jit


def fwd_and_bwd(
    fun: Callable[..., Any],
    argnums: int | Sequence[int],
    has_aux: bool = False,
    jitted: bool = True,
) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """The forward and the backward pass of `fun`, for the arguments at `argnums`.

    The first takes `fun`'s arguments, and returns (result, residuals), and then aux with `has_aux`.
    The second takes (residuals, cotangent), and returns the cotangents of those arguments.

    >>> forward, backward = ft.fwd_and_bwd(lambda x, y: x * y, 0)
    >>> value, residuals = forward(2.0, 3.0)
    >>> backward(residuals, 10.0).item()
    30.0
    """

    def forward(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
        chosen, call = choose_arguments(fun, argnums, args, kwargs)
        return vjp(call, *chosen.values(), has_aux=has_aux)

    def backward(residuals: Any, cotangent: Any) -> Any:
        cotangents = residuals(cotangent)
        return cotangents[0] if isinstance(argnums, int) else cotangents

    return (jit(forward), jit(backward)) if jitted else (forward, backward)
