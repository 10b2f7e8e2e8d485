"""Time `optim.minimize` beside SciPy's L-BFGS-B and pycma, in float64 on the CPU, in one run.

    python benchmarks/optimizers.py

L-BFGS takes the 100-dimensional Rosenbrock function from (-1.2, 1, ...) to a gradient of 1e-6.
CMA-ES takes a rotated 10-dimensional ellipsoid of condition 1e6 from ones, with sigma 0.5, to 1e-9.
The peers get NumPy objectives, and SciPy an analytic gradient. Rounds alternate between the two
sides, each with a new seed, and the figures are medians. The disk cache starts empty.
"""

import argparse
import statistics
import tempfile
import time

import cma
import numpy as np
import scipy.optimize

import functrace as ft
from functrace import optim

ROSENBROCK_START = np.tile([-1.2, 1.0], 50)
ROTATION = np.linalg.qr(np.random.default_rng(0).standard_normal((10, 10)))[0]
CURVATURES = np.logspace(0, 6, 10)


def rosenbrock(x):
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


def rosenbrock_with_gradient(x):
    valley, offset = x[1:] - x[:-1] ** 2, 1 - x[:-1]
    gradient = np.zeros_like(x)
    gradient[1:] = 200 * valley
    gradient[:-1] -= 400 * valley * x[:-1] + 2 * offset
    return 100 * valley @ valley + offset @ offset, gradient


def ellipsoid(x):
    return (CURVATURES * (ROTATION @ x) ** 2).sum()


def our_lbfgs(seed):
    result = optim.minimize(rosenbrock, ROSENBROCK_START, tol=1e-6)
    return int(result.nfev), np.abs(scipy.optimize.rosen_der(np.asarray(result.x))).max() <= 1e-6


def scipy_lbfgs(seed):
    options = {"gtol": 1e-6, "ftol": 0}
    result = scipy.optimize.minimize(
        rosenbrock_with_gradient, ROSENBROCK_START, jac=True, method="L-BFGS-B", options=options
    )
    return result.nfev, np.abs(result.jac).max() <= 1e-6


def our_cma_es(seed):
    key = ft.random.key(seed)
    result = optim.minimize(ellipsoid, np.ones(10), "cma_es", key=key, sigma=0.5, target=1e-9)
    return int(result.nfev), ellipsoid(np.asarray(result.x)) <= 1e-9


def pycma(seed):
    options = {"seed": seed + 1, "ftarget": 1e-9, "verbose": -9}
    result = cma.CMAEvolutionStrategy(np.ones(10), 0.5, options).optimize(ellipsoid).result
    return result.evaluations, result.fbest <= 1e-9


def measure(solve, seed):
    start = time.perf_counter()
    evaluations, solved = solve(seed)
    seconds = time.perf_counter() - start
    if not solved:
        raise SystemExit(f"{solve.__name__} missed its goal with seed {seed}")
    return evaluations, 1e3 * seconds


def compare(name, ours, peer, rounds):
    first_call, _ = measure(ours, 0)[1], measure(peer, 0)
    rows = [(*measure(ours, seed), *measure(peer, seed)) for seed in range(rounds)]
    count, took, peer_count, peer_took = map(statistics.median, zip(*rows))
    print(
        f"{name}: {count:.0f} evaluations against {peer_count:.0f} ({count / peer_count:.2f}x), "
        f"{took:.2f} ms against {peer_took:.1f} ({peer_took / took:.1f}x as fast), "
        f"first call {first_call / 1e3:.2f} s"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=21)
    rounds = parser.parse_args().rounds
    ft.config.update("enable_x64", True)
    ft.config.update("device", "cpu")
    with tempfile.TemporaryDirectory() as folder:
        ft.config.update("cache_dir", folder)
        ft.jit(lambda x: x - 3.0)(np.ones(3))  # start-up is not compile time
        compare("L-BFGS and SciPy", our_lbfgs, scipy_lbfgs, rounds)
        compare("CMA-ES and pycma", our_cma_es, pycma, rounds)


if __name__ == "__main__":
    main()
