"""Time the code of JAX's libraries, unchanged, on functrace and on JAX.

    python benchmarks/libraries.py --device cpu
    python benchmarks/libraries.py --device cuda --only diffrax_ode_gradient

It needs JAX and the libraries, at the versions in docs/libraries.md. The method is that of
compare.py, except that each workload applies its library's own jit.
"""

import functools

import compare
import numpy as np
from workloads import Inputs

WORKLOADS, TOLERANCES = {}, {}


def workload(build=None, *, tolerance=None):
    """A sampler's path parts from JAX's at the first rounding that changes a decision. So it
    returns statistics, and its `tolerance` allows for their Monte Carlo error."""
    if build is None:
        return functools.partial(workload, tolerance=tolerance)
    WORKLOADS[build.__name__] = build
    if tolerance:
        TOLERANCES[build.__name__] = tolerance
    return build


@workload
def flax_transformer_step(gpu):
    """AdamW on a causal language model: 4 layers of width 256, on 8 (or 64) times 128 tokens."""
    import jax.numpy as jnp
    import optax
    from flax import nnx

    vocabulary, width, length, batch = 2048, 256, 128, 64 if gpu else 8

    class Block(nnx.Module):
        def __init__(self, rngs):
            self.first, self.second = (nnx.LayerNorm(width, rngs=rngs) for _ in range(2))
            self.attention = nnx.MultiHeadAttention(4, width, decode=False, rngs=rngs)
            self.up = nnx.Linear(width, 4 * width, rngs=rngs)
            self.down = nnx.Linear(4 * width, width, rngs=rngs)

        def __call__(self, x, mask):
            x += self.attention(self.first(x), mask=mask)
            return x + self.down(nnx.gelu(self.up(self.second(x))))

    class Transformer(nnx.Module):
        def __init__(self, rngs):
            self.tokens = nnx.Embed(vocabulary, width, rngs=rngs)
            self.positions = nnx.Embed(length, width, rngs=rngs)
            self.blocks = nnx.List([Block(rngs) for _ in range(4)])
            self.norm = nnx.LayerNorm(width, rngs=rngs)
            self.head = nnx.Linear(width, vocabulary, rngs=rngs)

        def __call__(self, tokens):
            x = self.tokens(tokens) + self.positions(jnp.arange(length))
            for block in self.blocks:
                x = block(x, nnx.make_causal_mask(tokens))
            return self.head(self.norm(x))

    def loss(model, tokens):
        logits = model(tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    @nnx.jit
    def step(model, optimizer, tokens):
        value, grads = nnx.value_and_grad(loss)(model, tokens)
        optimizer.update(model, grads)
        return value, grads["tokens"]

    model = Transformer(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adamw(1e-4), wrt=nnx.Param)
    return step, (model, optimizer, jnp.asarray(Inputs().labels(vocabulary, batch, length + 1)))


@workload
def equinox_cnn_step(gpu):
    """Adam on 3 convolutions and 2 dense layers, for 64 (or 512) images of 3 by 32 by 32."""
    import equinox as eqx
    import jax
    import jax.numpy as jnp
    import optax

    keys, layers = iter(jax.random.split(jax.random.key(0), 5)), []
    for before, after in (3, 32), (32, 64), (64, 64):
        layers.append(eqx.nn.Conv2d(before, after, 3, padding=1, key=next(keys)))
        layers += eqx.nn.Lambda(jax.nn.relu), eqx.nn.MaxPool2d(2, 2)
    layers += eqx.nn.Lambda(jnp.ravel), eqx.nn.Linear(64 * 4 * 4, 128, key=next(keys))
    layers += eqx.nn.Lambda(jax.nn.relu), eqx.nn.Linear(128, 10, key=next(keys))
    model, optimizer = eqx.nn.Sequential(layers), optax.adam(1e-3)

    def loss(model, images, labels):
        logits = jax.vmap(model)(images)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    @eqx.filter_jit
    def step(model, state, images, labels):
        value, grads = eqx.filter_value_and_grad(loss)(model, images, labels)
        updates, state = optimizer.update(grads, state)
        return value, eqx.filter(eqx.apply_updates(model, updates), eqx.is_array), state

    inputs, batch = Inputs(), 512 if gpu else 64
    data = jax.device_put((inputs.normal(batch, 3, 32, 32), inputs.labels(10, batch)))
    return step, (model, optimizer.init(eqx.filter(model, eqx.is_array)), *data)


@workload(tolerance=0.1)
def numpyro_nuts(gpu):
    """500 (or 200) steps of warm-up and as many draws, for intercepts and slopes in 85 groups of
    919 points. On a GPU the trees are shallower too, as a call takes JAX many seconds there."""
    import jax
    import numpyro
    import numpyro.distributions as dist
    from numpyro.infer import MCMC, NUTS

    inputs, groups, points = Inputs(), 85, 919
    group, x = inputs.labels(groups, points), inputs.normal(points)
    intercepts, slopes = 1.5 + inputs.normal(groups, scale=0.4), inputs.normal(groups, scale=0.3)
    y = intercepts[group] + (slopes[group] - 0.7) * x + inputs.normal(points, scale=0.7)

    def varying(name):
        mean = numpyro.sample(f"{name}_mean", dist.Normal(0, 5))
        spread = numpyro.sample(f"{name}_spread", dist.HalfNormal(1))
        with numpyro.plate("groups", groups):
            offsets = numpyro.sample(f"{name}_offsets", dist.Normal(0, 1))
            return numpyro.deterministic(name, mean + spread * offsets)

    def model(group, x, y):
        expected = varying("intercept")[group] + varying("slope")[group] * x
        noise = numpyro.sample("noise", dist.HalfNormal(1))
        with numpyro.plate("points", points):
            numpyro.sample("y", dist.Normal(expected, noise), obs=y)

    @jax.jit  # or else each run would be compiled again, and only first calls would be timed
    def run(key, *data):
        kernel, steps = NUTS(model, max_tree_depth=5 if gpu else 10), 200 if gpu else 500
        mcmc = MCMC(kernel, num_warmup=steps, num_samples=steps, progress_bar=False)
        mcmc.run(key, *data)
        return [mcmc.get_samples()[name].mean(0) for name in ("intercept", "slope", "noise")]

    return run, (jax.random.key(0), *jax.device_put((group, x, y)))


@workload(tolerance=0.1)
def blackjax_chains(gpu):
    """256 chains of 50 NUTS steps, for a logistic regression on 1,000 points with 25 features."""
    import blackjax
    import jax
    import jax.numpy as jnp

    inputs, chains, features = Inputs(), 256, 25
    x = inputs.normal(1000, features)
    y = x @ inputs.normal(features, scale=0.5) + inputs.rng.logistic(size=len(x)) > 0

    @jax.jit
    def run(key, x, y):
        def density(w):
            logits = x @ w
            return (y * logits - jax.nn.softplus(logits)).sum() - 0.5 * w @ w

        nuts = blackjax.nuts(density, 0.04, jnp.ones(features))

        def advance(states, key):
            states, _ = jax.vmap(nuts.step)(jax.random.split(key, chains), states)
            return states, states.position

        start = jax.vmap(nuts.init)(jnp.zeros((chains, features)))
        draws = jax.lax.scan(advance, start, jax.random.split(key, 50))[1][20:]
        return draws.mean((0, 1)), draws.std((0, 1))

    return run, (jax.random.key(0), *jax.device_put((x, y.astype(np.float32))))


@workload(tolerance=0.02)  # the solver's own is 1e-3 a step, and the steps that it takes may differ
def diffrax_ode_gradient(gpu):
    """The gradient of 32 (or 256) adaptive Tsit5 solves of an MLP, by the default adjoint."""
    import diffrax
    import equinox as eqx
    import jax
    import jax.numpy as jnp

    def solve(network, times, start):
        return diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, y, args: network(y)),
            diffrax.Tsit5(),
            t0=times[0],
            t1=times[-1],
            dt0=times[1] - times[0],
            y0=start,
            stepsize_controller=diffrax.PIDController(rtol=1e-3, atol=1e-6),
            saveat=diffrax.SaveAt(ts=times),
        ).ys

    @eqx.filter_jit
    @eqx.filter_value_and_grad
    def gradient(network, times, paths):
        found = jax.vmap(functools.partial(solve, network, times))(paths[:, 0])
        return jnp.mean((found - paths) ** 2)

    network = eqx.nn.MLP(2, 2, 64, 2, jax.nn.softplus, jnp.tanh, key=jax.random.key(0))
    times, starts = np.linspace(0, 10, 100), Inputs().normal(256 if gpu else 32, 2)
    spirals = (starts @ [1, 1j])[:, None] * np.exp((1j - 0.1) * times)
    return gradient, (network, *jax.device_put((times, np.stack([spirals.real, spirals.imag], -1))))


@workload(tolerance=0.02)
def gymnax_rollout(gpu):
    """500 steps of 256 (or 4,096) CartPoles, with actions drawn from an MLP of width 64."""
    import gymnax
    import jax
    import jax.numpy as jnp

    env, settings = gymnax.make("CartPole-v1")

    def rollout(layers, key):
        def step(carry, key):
            (observation, state), (choosing, stepping) = carry, jax.random.split(key)
            hidden = observation
            for w, b in layers[:-1]:
                hidden = jnp.tanh(hidden @ w + b)
            action = jax.random.categorical(choosing, hidden @ layers[-1][0] + layers[-1][1])
            observation, state, reward, done, *_ = env.step(stepping, state, action, settings)
            return (observation, state), (observation, action, reward, done)

        first, rest = jax.random.split(key)
        return jax.lax.scan(step, env.reset(first, settings), jax.random.split(rest, 500))[1]

    @jax.jit
    def run(layers, keys):
        observations, *others = jax.vmap(rollout, (None, 0))(layers, keys)
        return observations.std((0, 1)), *(x.mean() for x in others)

    keys = jax.random.split(jax.random.key(0), 4096 if gpu else 256)
    return run, (jax.device_put(Inputs().dense(4, 64, 64, 2)), keys)


class Underneath(compare.JaxLike):
    """JAX, or functrace in its place, beneath the libraries."""

    def __init__(self, name, device):
        super().__init__(name, device)
        if name == "functrace":
            self.jx.install()

    def prepare(self, workload):
        function, args = workload(self.gpu)
        return function, self.wait(args)


if __name__ == "__main__":
    compare.main(compare.Suite(__doc__, WORKLOADS, Underneath, TOLERANCES))
