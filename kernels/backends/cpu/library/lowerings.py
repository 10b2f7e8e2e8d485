"""The custom lowerings of the vector back end. Most load when a program first needs them."""

from collections.abc import Callable
from typing import Any

from functrace.core.devices import load
from functrace.kernels.backends.cpu.library import attention, logarithms
from functrace.primitives import linalg, spectral
from functrace.primitives.elementary import log1p
from functrace.primitives.fft import fft
from functrace.primitives.messages import exchange
from functrace.primitives.reductions import arg_least, argsort


def _on_first_use(name: str, *first: Any) -> Callable[..., Any]:
    path = f"functrace.kernels.backends.cpu.library.{name}"
    return lambda *operands, **params: load(path)(*first, *operands, **params)


_DIRECT = linalg.cholesky, linalg.triangular_solve, linalg.lu, linalg.qr, linalg.column_pivots
_ITERATIVE = spectral.eigh, spectral.svd, spectral.eig, spectral.schur

LOWERINGS: dict[Any, Any] = {
    **attention.LOWERINGS,
    **{
        primitive: _on_first_use("lapack:lower", primitive) for primitive in (*_DIRECT, *_ITERATIVE)
    },
    exchange: _on_first_use("exchange:lower"),
    log1p: logarithms.lower_log1p,
    fft: _on_first_use("fourier:lower"),
    arg_least: _on_first_use("sorting:lower_arg_least"),
    argsort: _on_first_use("sorting:lower_argsort"),
}
