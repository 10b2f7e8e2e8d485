"""Fit a neural ODE to a damped pendulum, by differentiating through an adaptive-step solver.

The solver is an ordinary while_loop. Each trajectory takes its own number of steps, and reverse
mode goes back through exactly those steps.
"""

import argparse
import itertools

import numpy as np
from matplotlib.figure import Figure
from tqdm import trange

import functrace as ft
import functrace.numpy as jnp
from functrace import lax

WIDTHS = (2, 32, 32, 2)
TRAJECTORIES = 16
TIMES = np.linspace(0.0, 3.0, 7, dtype=np.float32)
NOISE = 0.02


def solve(slope, start, times, tolerance=1e-3):
    """The solution of y' = slope(y) at each of `times`, by Bogacki and Shampine's 3(2) pair."""

    def advance(state, end):
        def attempt(state):
            t, y, k1, step = state
            last = step >= end - t
            h = jnp.where(last, end - t, step)
            k2 = slope(y + h / 2 * k1)
            k3 = slope(y + 3 * h / 4 * k2)
            new = y + h * (2 * k1 + 3 * k2 + 4 * k3) / 9
            k4 = slope(new)
            error = h * (-5 * k1 + 6 * k2 + 8 * k3 - 9 * k4) / 72
            # The step size is a choice of the solver, not a part of the model.
            ratio = lax.stop_gradient(jnp.abs(error / (1 + jnp.abs(y))).max() / tolerance)
            accept = ~(ratio > 1)  # accepts NaN too, so that a diverged model cannot hang the loop
            proposal = h * jnp.clip(0.9 * jnp.nan_to_num(ratio, nan=0.0) ** (-1 / 3), 0.2, 5.0)
            accepted = jnp.where(last, end, t + h), new, k4
            kept = ft.tree.map(lambda a, b: jnp.where(accept, a, b), accepted, (t, y, k1))
            return *kept, jnp.where(last & accept, step, proposal)

        state = lax.while_loop(lambda state: state[0] < end, attempt, state)
        return state, state[1]

    return lax.scan(advance, (times[0], start, slope(start), 0.1), times)[1]


def pendulum(y):
    angle, velocity = y
    return jnp.stack([velocity, -2 * jnp.sin(angle) - 0.3 * velocity])


def initial_params(key):
    keys, init = ft.random.split(key, len(WIDTHS) - 1), ft.nn.initializers.lecun_normal()
    shapes = itertools.pairwise(WIDTHS)
    return [(init(key, shape), jnp.zeros(shape[1])) for key, shape in zip(keys, shapes)]


def network(params, y):
    for weights, bias in params[:-1]:
        y = jnp.tanh(y @ weights + bias)
    return y @ params[-1][0] + params[-1][1]


def trajectories(slope, starts, times, tolerance=1e-3):
    return ft.vmap(lambda start: solve(slope, start, times, tolerance))(starts)


def loss_fn(params, starts, observed):
    predicted = trajectories(lambda y: network(params, y), starts, TIMES)
    return ((predicted - observed) ** 2).mean()


def train(params, starts, observed, steps):
    optimizer = ft.optim.adamw(ft.optim.cosine_decay_schedule(2e-2, steps))

    @ft.jit
    def step(params, state):
        loss, grads = ft.value_and_grad(loss_fn)(params, starts, observed)
        updates, state = optimizer.update(grads, state, params)
        return ft.optim.apply_updates(params, updates), state, loss

    state = optimizer.init(params)
    for _ in (progress := trange(steps, unit="step")):
        params, state, loss = step(params, state)
        progress.set_postfix(loss=f"{loss:.4f}", refresh=False)
    return params


def plot(path, times, true, learned, observed):
    figure = Figure(figsize=(11, 4.5), layout="constrained")
    phase, series = figure.subplots(1, 2)
    phase.plot(*observed.reshape(-1, 2).T, ".", color="0.7", label="training data")
    for number, (exact, fitted) in enumerate(zip(true, learned)):
        names = ("pendulum", "neural ODE") if number == 0 else (None, None)
        for y, style, name in zip((exact, fitted), ("k-", "C1--"), names):
            phase.plot(*y.T, style, label=name)
            series.plot(times, y[:, 0], style)
    phase.set(xlabel="angle", ylabel="angular velocity", title="From new starting points")
    series.set(xlabel="time", ylabel="angle", title=f"Trained up to time {TIMES[-1]:g}")
    phase.legend()
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500, help="training steps")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", default="neural_ode.png", help="where to save the plot")
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be at least 1")

    start_key, noise_key, params_key = ft.random.split(ft.random.key(options.seed), 3)
    starts = ft.random.uniform(start_key, (TRAJECTORIES, 2), minval=-1.8, maxval=1.8)
    observed = trajectories(pendulum, starts, TIMES, tolerance=1e-6)
    observed += NOISE * ft.random.normal(noise_key, observed.shape)
    params = train(initial_params(params_key), starts, observed, options.steps)

    unseen, times = jnp.array([[1.5, 0.0], [-0.5, -1.0]]), jnp.linspace(0.0, 10.0, 101)
    true = np.asarray(trajectories(pendulum, unseen, times, tolerance=1e-6))
    learned = np.asarray(trajectories(lambda y: network(params, y), unseen, times))
    plot(options.plot, np.asarray(times), true, learned, np.asarray(observed))
    print(f"saved {options.plot}")
    print(f"error from new starting points: {np.sqrt(((learned - true) ** 2).mean()):.3f}")


if __name__ == "__main__":
    main()
