"""Running one function in every way that this machine can, and comparing the results."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from functrace._placement import device_put
from functrace.core import dtypes, trees
from functrace.core.array import Array
from functrace.core.conversion import as_array
from functrace.core.devices import CPU, listed_device
from functrace.core.errors import DeviceError, located
from functrace.core.narrow_floats import finfo
from functrace.core.settings import config
from functrace.kernels.backend import backend_for
from functrace.transforms.jit.api import jit

# The settings of each back end. Eager ones run even their loops operation by operation.
_BACKENDS: dict[str, dict[str, Any]] = {
    "cpu-eager": {"device": "cpu", "disable_jit": True},
    "cpu-simd": {"device": "cpu", "disable_jit": False, "cpu_code": "simd"},
    "cpu-numba": {"device": "cpu", "disable_jit": False, "cpu_code": "numba"},
    "cuda-eager": {"device": "cuda", "disable_jit": True},
    "cuda": {"device": "cuda", "disable_jit": False},
    "wgpu-eager": {"device": "wgpu", "disable_jit": True},
    "wgpu": {"device": "wgpu", "disable_jit": False},
}


def _is_available(backend: str) -> bool:
    if backend == "cpu-simd":
        try:
            with config.override("cpu_code", "simd"):
                backend_for(CPU).target()
        except DeviceError:
            return False
    return not listed_device(_BACKENDS[backend]["device"]).why_unusable()


def _run(backend: str, fun: Callable[..., Any], args: Any) -> tuple[list[Array], trees.Tree]:
    with contextlib.ExitStack() as settings:
        for name, value in _BACKENDS[backend].items():
            settings.enter_context(config.override(name, value))
        place = lambda x: device_put(x, config.device) if isinstance(x, (Array, np.ndarray)) else x
        leaves, tree = trees.flatten(jit(fun)(*trees.map_leaves(place, args)))
        return list(map(as_array, leaves)), tree


def _compare(
    found: Array, expected: Array, rtol: float | None, atol: float | None, where: str
) -> None:
    if not found.type.matches(expected.type):
        raise AssertionError(f"{where}: {found.type} and {expected.type}.")
    x, y = (array.host_value("A comparison") for array in (found, expected))
    if expected.dtype not in dtypes.INEXACT:
        return np.testing.assert_array_equal(x, y, err_msg=where)
    # Sums in another order lose a few digits, relative to the largest terms.
    tolerance = float(finfo(expected.dtype).eps) ** 0.7
    x, y = (values.astype(np.result_type(np.float64, values.dtype)) for values in (x, y))
    scale = np.abs(y[np.isfinite(y)]).max(initial=0)
    rtol, atol = tolerance if rtol is None else rtol, tolerance * scale if atol is None else atol
    np.testing.assert_allclose(x, y, rtol, atol, err_msg=where)


def assert_backends_agree(
    fun: Callable[..., Any],
    /,
    *args: Any,
    rtol: float | None = None,
    atol: float | None = None,
    backends: Sequence[str] | None = None,
) -> list[str]:
    """Raise AssertionError unless `fun(*args)` is the same on each back end. Returns their names.

    By default they are all that this machine has of "cpu-eager", "cpu-simd", "cpu-numba",
    "cuda-eager", "cuda", "wgpu-eager" and "wgpu". Each is compared with the first. One that is
    named in `backends` must be usable. Structure, shapes, types, integers and the places of NaNs
    must be equal. For floats, `rtol` is by default the type's epsilon to the power 0.7 (1.4e-5 for
    float32), and `atol` is that much of the result's largest magnitude.
    """
    names = list(filter(_is_available, _BACKENDS) if backends is None else backends)
    if len(set(names)) < 2 or not set(names) <= _BACKENDS.keys():
        raise ValueError(located(f"backends={backends} must name two or more of {[*_BACKENDS]}."))
    expected, tree = _run(names[0], fun, args)
    for name in names[1:]:
        found, found_tree = _run(name, fun, args)
        problem = f"{name} and {names[0]} differ in result"
        if found_tree != tree:
            raise AssertionError(f"{problem}: {found_tree} and {tree}.")
        for x, y, path in zip(found, expected, trees.leaf_paths(tree)):
            _compare(x, y, rtol, atol, problem + path)
    return names
