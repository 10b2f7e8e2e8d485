"""Evolve a small network that swings a pole up on a cart and balances it, by CMA-ES.

A generation is one compiled call: a scan over time, mapped over starting states, mapped over the
population. Nothing is differentiated.
"""

import argparse

import numpy as np
from matplotlib.figure import Figure
from tqdm import trange

import functrace as ft
import functrace.numpy as jnp
from functrace import lax, optim

GRAVITY, CART_MASS, POLE_MASS, HALF_LENGTH = 9.8, 1.0, 0.1, 0.5
MAX_FORCE, TRACK_END = 15.0, 2.4
TIME_STEP, STEPS = 0.02, 400
HIDDEN, STARTS = 8, 8


def force(params, state):
    position, velocity, angle, spin = state
    seen = jnp.stack([position, velocity / 2, jnp.cos(angle), jnp.sin(angle), spin / 4])
    return MAX_FORCE * jnp.tanh(jnp.tanh(seen @ params["w"] + params["b"]) @ params["out"])


def advance(state, push):
    """One step of semi-implicit Euler, without friction. The angle is zero when upright."""
    position, velocity, angle, spin = state
    sin, cos, mass = jnp.sin(angle), jnp.cos(angle), CART_MASS + POLE_MASS
    shove = (push + POLE_MASS * HALF_LENGTH * spin**2 * sin) / mass
    turn = (GRAVITY * sin - cos * shove) / (HALF_LENGTH * (4 / 3 - POLE_MASS * cos**2 / mass))
    velocity += TIME_STEP * (shove - POLE_MASS * HALF_LENGTH * turn * cos / mass)
    spin += TIME_STEP * turn
    return position + TIME_STEP * velocity, velocity, angle + TIME_STEP * spin, spin


def rollout(params, start):
    """The cart's position, the pole's height (from -1 to 1) and its spin, at every step."""

    def step(state, _):
        state = advance(state, force(params, state))
        return state, (state[0], jnp.cos(state[2]), state[3])

    return lax.scan(step, tuple(start), length=STEPS)[1]


rollouts = ft.vmap(rollout, (None, 0))


def starts_near(key, angles):
    jitter = ft.random.uniform(key, (len(angles), 4), minval=-0.3, maxval=0.3)
    return jitter.at[:, 2].add(angles)


def reward(params, starts):
    """Near 1 if the pole soon stands still in the middle. Leaving the track earns nothing more."""
    position, height, spin = rollouts(params, starts)
    room = jnp.maximum(1 - (position / TRACK_END) ** 2, 0)
    on_track = jnp.cumsum(room == 0, axis=1) == 0
    return (on_track * room * ((1 + height) / 2) ** 4 / (1 + spin**2 / 4)).mean()


def evolve(key, generations, population):
    strategy = optim.cma_es(sigma=0.5, population_size=population)

    @ft.jit
    def generation(state, key):
        key, starts_key = ft.random.split(key)
        # All candidates face the same starts. Those near the top teach balance early.
        starts = starts_near(starts_key, jnp.array([0, np.pi]).repeat(STARTS // 2))
        rewards = ft.vmap(reward, (0, None))(strategy.ask(state), starts)
        return strategy.tell(state, -rewards), key, jnp.median(rewards)

    key, strategy_key = ft.random.split(key)
    zeros = {"w": jnp.zeros((5, HIDDEN)), "b": jnp.zeros(HIDDEN), "out": jnp.zeros(HIDDEN)}
    state, medians = strategy.init(zeros, strategy_key), []
    for _ in (progress := trange(generations, unit="generation")):
        state, key, median = generation(state, key)
        medians.append(float(median))
        progress.set_postfix(reward=f"{medians[-1]:.3f}", refresh=False)
    return state.mean, medians  # the best single candidate may only have been lucky


def plot(path, medians, position, height):
    figure = Figure(figsize=(13, 4), layout="constrained")
    (history, pole, cart), times = figure.subplots(1, 3), TIME_STEP * np.arange(1, STEPS + 1)
    history.plot(medians)
    history.set(xlabel="generation", ylabel="median reward", title="Evolution")
    pole.plot(times, height.T, "C0", alpha=0.3)
    pole.set(xlabel="time (s)", ylabel="height of the pole", title="From new starts")
    cart.plot(times, position.T, "C1", alpha=0.3)
    cart.set(xlabel="time (s)", ylabel="position of the cart (m)", ylim=(-TRACK_END, TRACK_END))
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--generations", type=int, default=500)
    parser.add_argument("--population", type=int, default=64)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", default="cartpole_cma_es.png", help="where to save the plot")
    options = parser.parse_args()
    if options.generations < 1 or options.population < 2:
        parser.error("--generations must be at least 1, and --population at least 2")

    train_key, test_key = ft.random.split(ft.random.key(options.seed))
    params, medians = evolve(train_key, options.generations, options.population)
    hanging = starts_near(test_key, jnp.full(1000, np.pi))
    position, height, _ = ft.device_get(ft.jit(rollouts)(params, hanging))
    plot(options.plot, medians, position[:20], height[:20])
    print(f"saved {options.plot}")
    # Balanced: never off the track, and within 12 degrees of upright for the second half.
    upright = (height[:, STEPS // 2 :] > np.cos(np.radians(12))).all(axis=1)
    balanced = upright & (np.abs(position) < TRACK_END).all(axis=1)
    print(f"share of 1000 new starts swung up and balanced: {balanced.mean():.3f}")


if __name__ == "__main__":
    main()
