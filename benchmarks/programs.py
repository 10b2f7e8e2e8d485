"""More programs at awkward sizes, to check that the speed on `workloads.py` is general.

They have the form of those workloads, but no PyTorch versions. A loop's name ends in `_loop`.
"""

import importlib

import numpy as np
from workloads import Inputs, cross_entropy, layer_norm, mlp

PROGRAMS = {}


def program(build):
    PROGRAMS[build.__name__] = build
    return build


@program
def written_attention(jx, gpu):
    jnp, r, (batch, tokens, heads, size) = jx.numpy, Inputs(), (3, 197, 5, 24)
    width = heads * size

    def loss(weights, x):
        q, k, v = ((x @ w).reshape(batch, tokens, heads, size) for w in weights[:3])
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / size**0.5
        scores = jnp.where(jnp.tril(jnp.ones((tokens, tokens), bool)), scores, -1e9)
        mixed = jnp.einsum("bhqk,bkhd->bqhd", jx.nn.softmax(scores), v).reshape(x.shape)
        return (layer_norm(jx, x + mixed @ weights[3], 1.0, 0.0) * x).mean()

    weights = [r.normal(width, width, scale=0.1) for _ in range(4)]
    return jx.value_and_grad(loss), (weights, r.normal(batch, tokens, width))


@program
def batch_norm(jx, gpu):
    jnp, r = jx.numpy, Inputs()

    def loss(x, gain, bias):
        mean, variance = x.mean((0, 2, 3), keepdims=True), x.var((0, 2, 3), keepdims=True)
        y = (x - mean) / jnp.sqrt(variance + 1e-5) * gain[:, None, None] + bias[:, None, None]
        return (jx.nn.relu(y) ** 3).mean()

    return jx.grad(loss, (0, 1, 2)), (r.normal(30, 43, 27, 27), r.normal(43), r.normal(43))


@program
def graph_network(jx, gpu):
    jnp, r, (nodes, edges, width) = jx.numpy, Inputs(), (2708, 21113, 37)

    def loss(params, x, senders, receivers, labels):
        for message, update in params[0]:
            pairs = jnp.concatenate([x[senders], x[receivers]], -1)
            sent = jx.nn.silu(pairs @ message[0] + message[1])
            x = x + jnp.tanh(jx.ops.segment_sum(sent, receivers, nodes) @ update[0] + update[1])
        return cross_entropy(jx, mlp(params[1], x, None), labels)

    params = [r.dense(2 * width, width, width) for _ in range(2)], r.dense(width, 7)
    graph = r.normal(nodes, width), r.labels(nodes, edges), r.labels(nodes, edges)
    return jx.value_and_grad(loss), (params, *graph, r.labels(7, nodes))


@program
def stencil(jx, gpu):
    jnp = jx.numpy

    def laplacian(u):
        return sum(jnp.roll(u, shift, axis) for shift in (1, -1) for axis in (0, 1)) - 4 * u

    def react_and_diffuse(u, v):
        growth = u * v * v
        return u + 0.16 * laplacian(u) - growth, v + 0.08 * laplacian(v) + growth - 0.1 * v

    return react_and_diffuse, (Inputs().normal(701, 903), Inputs().normal(701, 903, scale=0.3))


@program
def residual_block(jx, gpu):
    jnp, r = jx.numpy, Inputs()

    def loss(kernels, x):
        x = jx.nn.relu(jx.lax.conv(x, kernels[0], (2, 2), "SAME"))
        y = jx.nn.relu(jx.lax.conv(x, kernels[1], (1, 1), "SAME"))
        return jnp.tanh(x + jx.lax.conv(y, kernels[2], (1, 1), "SAME")).mean()

    kernels = [r.normal(40, n, size, size, scale=0.05) for n, size in [(11, 5), (40, 3), (40, 3)]]
    return jx.value_and_grad(loss), (kernels, r.normal(9, 11, 45, 45))


@program
def gaussian_process(jx, gpu):
    jnp, r = jx.numpy, Inputs()
    linalg = importlib.import_module(f"{jx.__name__}.scipy.linalg")

    def loss(scales, x, y):
        distances = (((x[:, None] - x[None]) * scales) ** 2).sum(-1)
        factor = jnp.linalg.cholesky(jnp.exp(-distances / 2) + jnp.eye(len(x)))
        weights = linalg.cho_solve((factor, True), y)
        return y @ weights / 2 + jnp.log(jnp.diag(factor)).sum()

    return jx.value_and_grad(loss), (1 + r.normal(5, scale=0.1), r.normal(413, 5), r.normal(413))


@program
def dropout_autoencoder(jx, gpu):
    jnp, r = jx.numpy, Inputs()

    def loss(params, x, seed):
        noise_key, mask_key = jx.random.split(jx.random.key(seed))
        x = jnp.where(jx.random.bernoulli(mask_key, 0.8, x.shape), x / 0.8, 0)
        mean, spread = jnp.split(mlp(params[0], x, jx.nn.gelu), 2, -1)
        code = mean + jx.nn.softplus(spread) * jx.random.normal(noise_key, mean.shape)
        return ((mlp(params[1], code, jx.nn.gelu) - x) ** 2).mean() + (mean**2).mean()

    params = r.dense(781, 203, 42), r.dense(21, 203, 781)
    return jx.value_and_grad(loss), (params, r.normal(250, 781), np.int32(0))


@program
def nearest_neighbours(jx, gpu):
    r = Inputs()

    def neighbour_mean(points, queries, values):
        distances = ((queries[:, None] - points) ** 2).sum(-1)
        return values[jx.lax.top_k(-distances, 7)[1]].mean(1), jx.numpy.sort(values)

    return neighbour_mean, (r.normal(5003, 3), r.normal(301, 3), r.normal(5003))


@program
def logistic_regression(jx, gpu):
    r = Inputs()

    def loss(w, x, y):
        logits = x @ w
        return (jx.nn.softplus(logits) - y * logits).mean()

    data = r.normal(20011, 123), r.labels(2, 20011).astype(np.float32)
    return jx.value_and_grad(loss), (r.normal(123, scale=0.1), *data)


@program
def kalman_loop(jx, gpu):
    jnp, r, (states, sensors) = jx.numpy, Inputs(), (6, 3)

    def loss(model, readings):
        motion, sensing = model

        def step(belief, reading):
            mean = motion @ belief[0]
            spread = motion @ belief[1] @ motion.T + 0.1 * jnp.eye(states)
            surprise = reading - sensing @ mean
            expected = sensing @ spread @ sensing.T + jnp.eye(sensors)
            gain = jnp.linalg.solve(expected, sensing @ spread).T
            cost = surprise @ jnp.linalg.solve(expected, surprise) + jnp.linalg.slogdet(expected)[1]
            return (mean + gain @ surprise, spread - gain @ expected @ gain.T), cost

        return jx.lax.scan(step, (jnp.zeros(states), jnp.eye(states)), readings)[1].mean()

    model = r.normal(states, states, scale=0.25), r.normal(sensors, states)
    return jx.value_and_grad(loss), (model, r.normal(997, sensors))


@program
def newton_loop(jx, gpu):
    jnp, r = jx.numpy, Inputs()

    def solve(target):
        residual = lambda x: x + 0.3 * jnp.tanh(x[::-1]) + 0.1 * x**3 - target
        step = lambda x: x - jnp.linalg.solve(jx.jacfwd(residual)(x), residual(x))
        return jx.lax.while_loop(lambda x: jnp.abs(residual(x)).max() > 1e-4, step, target)

    return jx.vmap(solve), (r.normal(10007, 3),)


@program
def heat_loop(jx, gpu):
    def step(_, u):
        around = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]
        return u.at[1:-1, 1:-1].set(0.2 * (around + u[1:-1, 1:-1]))

    return (lambda u: jx.lax.fori_loop(0, 200, step, u)), (Inputs().normal(131, 157),)


@program
def hidden_markov_loop(jx, gpu):
    r = Inputs()

    def likelihood(moves, emissions, symbols):
        def step(belief, symbol):
            return jx.nn.logsumexp(belief[:, None] + moves, 0) + emissions[:, symbol], None

        return jx.nn.logsumexp(jx.lax.scan(step, emissions[:, 0], symbols)[0])

    return jx.value_and_grad(likelihood), (r.normal(23, 23), r.normal(23, 51), r.labels(51, 499))


@program
def gated_recurrence_loop(jx, gpu):
    jnp, r, width = jx.numpy, Inputs(), 50

    def loss(params, xs):
        def step(h, x):
            update, reset = jnp.split(jx.nn.sigmoid(x @ params[0] + h @ params[1]), 2, -1)
            h = update * h + (1 - update) * jnp.tanh(x @ params[2] + (reset * h) @ params[3])
            return h, h.sum()

        return (jx.lax.scan(step, jnp.zeros((xs.shape[1], width)), xs)[1] ** 2).mean()

    params = [r.normal(m, n, scale=0.1) for n in (2 * width, width) for m in (13, width)]
    return jx.value_and_grad(loss), (params, r.normal(150, 11, 13))
