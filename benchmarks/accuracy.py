"""The worst error of each vector maths function, in units in the last place.

    python benchmarks/accuracy.py [--samples 2000000] [--device wgpu]

A third of the arguments are random bit patterns, a third spread over the useful range, and a third
crowd around the places where functions are delicate. The oracle works in the next wider type.
wgpu's adapters may flush subnormal numbers, so there such arguments and results are left out.
"""

import argparse

import numpy as np
import scipy.special

import functrace as ft
import functrace.numpy as jnp
from functrace.kernels.backends.cpu.library import logarithms
from functrace.kernels.backends.cpu.simd import backend
from functrace.primitives import elementary, pointwise, special

ORACLES = {"erf": scipy.special.erf, "erfc": scipy.special.erfc, "fmod": np.fmod, "pow": np.power}
ORACLES["lgamma"] = lambda x: np.where(np.isinf(x), np.inf, scipy.special.gammaln(x))
ORACLES["rsqrt"] = lambda x: 1 / np.sqrt(x)
PRIMITIVES = {"pow": elementary.pow_, "fmod": pointwise.rem, "lgamma": special.lgamma}
BINARY = ("pow", "atan2", "fmod")
WIDER = {"float32": np.float64, "float64": np.longdouble}


def vector_functions():
    """(name, type) for each that can be measured: some machines have nothing beyond float64."""
    public = backend.target().functions.keys() - logarithms.FUNCTIONS.keys()
    found = sorted((name, dtype.name) for name, dtype in public)
    return [(name, type) for name, type in found if np.finfo(WIDER[type]).eps < np.finfo(type).eps]


def arguments(dtype, count, random):
    info, third = np.finfo(dtype), count // 3
    patterns = np.frombuffer(random.bytes(third * info.bits // 8), dtype)
    spread = random.uniform(-1, 1, third) * random.choice([1, 2, 5, 12, 110, 750, 1e5], third)
    limits = np.log([info.max, 2.0 * float(info.max / 4), info.tiny], dtype=np.float64)
    delicate = [0, 0.5, 0.5**0.5, 1, 2**0.5, 2, *(np.pi / 4 * np.arange(1, 9)), *limits]
    offsets = random.normal(size=third) * 2.0 ** -random.integers(2, info.nmant, third)
    crowded = (random.choice(delicate, third) + offsets) * random.choice([-1, 1], third)
    edges = [0, 1, 2, np.inf, np.nan, info.max, info.tiny, info.smallest_subnormal]
    edges = np.array(edges, dtype)
    return np.concatenate([patterns, spread.astype(dtype), crowded.astype(dtype), edges, -edges])


@np.errstate(all="ignore")
def worst_error(name, dtype, count, device="cpu"):
    """The error and its arguments. A wrong NaN, infinity or sign of zero counts as infinite."""
    random, info = np.random.default_rng(0), np.finfo(dtype)
    operands = [arguments(dtype, count, random)]
    if name in BINARY:
        pairs = np.meshgrid(*[operands[0][-16:]] * 2)
        both = operands[0], random.permutation(arguments(dtype, count, random))
        operands = [np.append(x, edges) for x, edges in zip(both, pairs)]
    primitive = PRIMITIVES.get(name) or getattr(elementary, name)
    with ft.config.override("device", device), ft.config.override("cpu_code", "simd"):
        found = np.asarray(
            ft.jit(lambda *x: primitive(*x))(*(jnp.array(x, dtype) for x in operands))
        )
    operands = [np.where(np.isnan(x), np.nan, x.astype(WIDER[dtype])) for x in operands]
    exact = (ORACLES.get(name) or getattr(np, name))(*operands)
    rounded = exact.astype(dtype)
    unit = np.spacing(np.minimum(abs(rounded), np.nextafter(info.max, 0)))
    error = np.where(
        found == rounded, np.nan_to_num(abs(found - exact), posinf=0), abs(found - exact)
    )
    error = np.nan_to_num(error / unit, nan=np.inf, posinf=np.inf)
    error[np.isnan(found) & np.isnan(exact)] = 0
    error[(exact == 0) & (np.signbit(found) != np.signbit(exact))] = np.inf
    for x in (*operands, exact) if device == "wgpu" else ():
        error[(x != 0) & (abs(x) < info.tiny)] = 0
    return float(error.max()), [float(x[error.argmax()]) for x in operands]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=2_000_000)
    parser.add_argument("--device", choices=["cpu", "wgpu"], default="cpu")
    options = parser.parse_args()
    more = [("cbrt", "float32"), ("cbrt", "float64"), ("log10", "float64"), ("pow", "float64")]
    for name, dtype in sorted(vector_functions() + more * (options.device == "wgpu")):
        error, where = worst_error(name, dtype, options.samples, options.device)
        print(f"{name:7}{dtype:9}{error:6.2f}   at {', '.join(map(repr, where))}", flush=True)


if __name__ == "__main__":
    main()
