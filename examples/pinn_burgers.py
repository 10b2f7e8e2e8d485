"""Solve Burgers' equation with a physics-informed network: Adam first, then L-BFGS.

The equation is u_t + u u_x = ν u_xx, with u = -sin(πx) at t = 0 and u = 0 at x = ±1. A steep front
forms at x = 0. The network sees no solution, only how far it is from satisfying the equation.
"""

import argparse
import itertools

import numpy as np
from matplotlib.figure import Figure
from tqdm import trange

import functrace as ft
import functrace.numpy as jnp
from functrace import lax, optim

VISCOSITY = 0.01 / np.pi
WIDTHS = (2, 16, 16, 16, 16, 1)
STEPS_PER_CALL = 50


def initial_params(key):
    keys, init = ft.random.split(key, len(WIDTHS) - 1), ft.nn.initializers.glorot_normal()
    shapes = itertools.pairwise(WIDTHS)
    return [{"w": init(key, shape), "b": jnp.zeros(shape[1])} for key, shape in zip(keys, shapes)]


def solution(params, t, x):
    """u at one point. Its form makes the initial and boundary conditions hold exactly."""
    h = jnp.stack([2 * t - 1, 4 * x])
    for layer in params[:-1]:
        h = jnp.tanh(h @ layer["w"] + layer["b"])
    output = (h @ params[-1]["w"] + params[-1]["b"])[0]
    return t * (1 - x * x) * output - jnp.sin(np.pi * x)


def residual(params, t, x):
    u = lambda t, x: solution(params, t, x)
    u_t, u_x, u_xx = ft.jacfwd(u, 0), ft.jacfwd(u, 1), ft.jacfwd(ft.jacfwd(u, 1), 1)
    return u_t(t, x) + u(t, x) * u_x(t, x) - VISCOSITY * u_xx(t, x)


def train(name, optimizer, loss_fn, loss_and_grads, params, steps):
    def step(carry, _):
        params, state = carry
        loss, grads = loss_and_grads(params, state=state)
        extra = {"value": loss, "grad": grads, "value_fn": loss_fn}  # for a line search
        updates, state = optimizer.update(grads, state, params, **extra)
        return (optim.apply_updates(params, updates), state), loss

    run = ft.jit(lambda carry: lax.scan(step, carry, length=STEPS_PER_CALL))
    carry, losses = (params, optimizer.init(params)), []
    for _ in (progress := trange(0, steps, STEPS_PER_CALL, desc=name, unit_scale=STEPS_PER_CALL)):
        carry, recent = run(carry)
        losses += recent.tolist()
        progress.set_postfix(loss=f"{losses[-1]:.2e}", refresh=False)
    return carry[0], losses


def exact_solution(t, x):
    """The Cole-Hopf formula, by Gauss-Hermite quadrature."""
    nodes, weights = np.polynomial.hermite.hermgauss(100)
    y = np.pi * (x[..., None] - np.sqrt(4 * VISCOSITY * t[..., None]) * nodes)
    heat = weights * np.exp(-np.cos(y) / (2 * np.pi * VISCOSITY))
    return -(np.sin(y) * heat).sum(-1) / heat.sum(-1)


def plot(path, t, x, exact, learned, adam_losses, lbfgs_losses):
    figure = Figure(figsize=(11, 4.5), layout="constrained")
    profiles, history = figure.subplots(1, 2)
    for row in range(0, len(t), len(t) // 4):
        profiles.plot(x[row], exact[row], "k-", label=None if row else "exact")
        profiles.plot(x[row], learned[row], "--", label=f"network, t = {t[row, 0]:g}")
    profiles.set(xlabel="x", ylabel="u", title="Burgers' equation")
    history.semilogy(adam_losses, label="Adam")
    history.semilogy(len(adam_losses) + np.arange(len(lbfgs_losses)), lbfgs_losses, label="L-BFGS")
    history.set(xlabel="step", ylabel="mean squared residual", title="Training")
    profiles.legend()
    history.legend()
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--adam-steps", type=int, default=1000)
    parser.add_argument("--lbfgs-steps", type=int, default=3000)
    parser.add_argument("--points", type=int, default=3000, help="where the equation is enforced")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", default="pinn_burgers.png", help="where to save the plot")
    options = parser.parse_args()
    if min(options.adam_steps, options.lbfgs_steps, options.points) < 1:
        parser.error("--adam-steps, --lbfgs-steps and --points must be at least 1")

    params_key, points_key = ft.random.split(ft.random.key(options.seed))
    times, spread = ft.random.uniform(points_key, (2, options.points))
    places = (2 * spread - 1) * jnp.abs(2 * spread - 1)  # denser near the front
    loss_fn = lambda params: (ft.vmap(residual, (None, 0, 0))(params, times, places) ** 2).mean()

    t, x = np.meshgrid(np.linspace(0, 1, 41), np.linspace(-1, 1, 400), indexing="ij")
    exact = exact_solution(t, x)
    on_grid = ft.jit(ft.vmap(ft.vmap(solution, (None, 0, 0)), (None, 0, 0)))
    error = lambda params: np.linalg.norm(on_grid(params, t, x) - exact) / np.linalg.norm(exact)

    afresh = lambda params, state: ft.value_and_grad(loss_fn)(params)
    params, adam = initial_params(params_key), optim.adam(5e-3)
    params, adam_losses = train("Adam", adam, loss_fn, afresh, params, options.adam_steps)
    print(f"after Adam, loss: {adam_losses[-1]:.5f}, relative error: {error(params):.4f}")

    # The line search has already evaluated the loss at the new parameters.
    reused, lbfgs = optim.value_and_grad_from_state(loss_fn), optim.lbfgs(memory_size=50)
    params, lbfgs_losses = train("L-BFGS", lbfgs, loss_fn, reused, params, options.lbfgs_steps)
    print(f"after L-BFGS, loss: {lbfgs_losses[-1]:.5f}, relative error: {error(params):.4f}")
    plot(options.plot, t, x, exact, np.asarray(on_grid(params, t, x)), adam_losses, lbfgs_losses)
    print(f"saved {options.plot}")


if __name__ == "__main__":
    main()
