"""Short forms of the examples that show the optimizers."""

import re
import runpy
import sys

import numpy as np
import pytest
from scipy.integrate import quad
from scipy.stats import norm

import functrace as ft
from tests.support.processes import ROOT

for package in "matplotlib", "sklearn", "tqdm":
    pytest.importorskip(package)


def load(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """Runs an example, and gives the numbers that it printed after a colon."""

    def run(name, *options):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, *options])
        load(name)["main"]()
        return list(map(float, re.findall(r": ([\d.]+)", capsys.readouterr().out)))

    return run


def test_lbfgs_finishes_what_adam_began(run, tmp_path):
    options = "--adam-steps=100", "--lbfgs-steps=600", "--points=256"
    adam_loss, _, lbfgs_loss, _ = run("pinn_burgers", *options)
    assert lbfgs_loss < adam_loss / 20
    assert (tmp_path / "pinn_burgers.png").stat().st_size


def test_the_network_matches_the_exact_solution(run, thorough):
    assert run("pinn_burgers")[-1] < 0.02


def test_the_evolved_controller_balances_the_pole(run, tmp_path):
    assert run("cartpole_cma_es", "--generations=350")[0] > 0.9
    assert (tmp_path / "cartpole_cma_es.png").stat().st_size


def test_private_training_learns_and_pays_for_stronger_privacy(run):
    [usual] = run("private_digits", "--steps=40")
    [strict] = run("private_digits", "--steps=40", "--epsilon=0.05")
    assert strict < 0.6 < 0.88 < usual


def test_the_privacy_claimed_is_the_privacy_given():
    example = load("private_digits")
    # By definition, δ is the mass by which one output's density exceeds e^ε times its neighbour's.
    shift = np.sqrt(100) / example["noise_for"](3.0, 1e-5, 100)
    excess = lambda x: max(norm.pdf(x - shift) - np.exp(3.0) * norm.pdf(x), 0)
    np.testing.assert_allclose(quad(excess, 3, 12, epsabs=1e-12)[0], 1e-5, 1e-4)

    key, rng = ft.random.key(0), np.random.default_rng(0)
    params, labels = example["initial_params"](key), rng.integers(10, size=8)
    images = rng.random((8, 64)) * np.logspace(0, 2, 8)[:, None]

    def total(count, noise):
        mean = example["private_gradient"](params, images[:count], labels[:count], noise, key)
        return count * ft.flatten_util.ravel_pytree(mean)[0]

    assert 0.5 < np.linalg.norm(total(8, 0.0) - total(7, 0.0)) <= 1 + 1e-5
    np.testing.assert_allclose(np.std(total(8, 5.0) - total(8, 0.0)), 5, 0.05)
