"""Layers, recurrences and algorithms. Each reference spells out the definition in float64."""

import itertools

import numpy as np
import scipy.special as sp
from scipy.spatial.distance import cdist

import functrace as ft
from functrace import algorithms, nn, testing
from tests.ops.spec import FLOATS, OpSpec

ones = lambda *shape: np.ones(shape, np.float32)
ids = lambda *values: np.array(values, np.int32)


def normalized(x, axes, epsilon=1e-5):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon)


def batch_norm(x, scale, bias, mean, variance):
    y = normalized(x, (0, 2)) * scale[:, None] + bias[:, None]
    return y, 0.9 * mean + 0.1 * x.mean((0, 2)), 0.9 * variance + 0.1 * x.var((0, 2), ddof=1)


def running(make, *shape):
    return [(make(*shape), make(3), make(3), make(3), make(3, low=0.5))]


def rope(x, positions, interleaved):
    """Each pair is a complex number, and the rotation is a product."""
    half = x.shape[-1] // 2
    halves = slice(half), slice(half, None)
    real, imaginary = (slice(0, None, 2), slice(1, None, 2)) if interleaved else halves
    angles = positions[..., None, None] * 10_000.0 ** (-np.arange(half) / half)
    turned, y = (x[..., real] + 1j * x[..., imaginary]) * np.exp(1j * angles), np.empty_like(x)
    y[..., real], y[..., imaginary] = turned.real, turned.imag
    return y


def conv1d(x, weight, bias, stride, padding, dilation, groups):
    x = np.pad(x, [(0, 0)] * (x.ndim - 1) + [padding])
    outputs, share, taps = weight.shape
    length = (x.shape[-1] - dilation * (taps - 1) - 1) // stride + 1
    y = np.zeros((*x.shape[:-2], outputs, length)) + bias[:, None]
    for o, c, k, n in np.ndindex(*weight.shape, length):
        channel = o // (outputs // groups) * share + c
        y[..., o, n] += weight[o, c, k] * x[..., channel, n * stride + k * dilation]
    return y


def embedding(table, ids):
    inside = (ids >= 0) & (ids < len(table))
    return np.where(inside[..., None], table[np.where(inside, ids, 0)], np.nan)


def label_loss(logits, labels):
    return -(embedding(np.eye(logits.shape[-1]), labels) * sp.log_softmax(logits, -1)).sum(-1)


def selective_scan(x, delta, A, B, C, D, h):
    y = np.empty_like(x)
    for t in range(x.shape[-2]):
        step = delta[..., t, :, None]
        h = np.exp(step * A) * h + step * B[..., t, None, :] * x[..., t, :, None]
        y[..., t, :] = (h * C[..., t, None, :]).sum(-1) + D * x[..., t, :]
    return y, h


def scan_inputs(make, time, batch=(2,)):
    signals = make(*batch, time, 3), make(*batch, time, 3, low=0.1, high=1)
    maps = make(3, 2, high=-0.2), make(*batch, time, 2), make(*batch, time, 2)
    return *signals, *maps, make(3), make(*batch, 3, 2)


def gated_delta_net(q, k, v, g, beta, state):
    y, state = np.empty_like(v), state.copy()
    for b, t, h in np.ndindex(*g.shape):
        at, S = (b, t, h), state[b, h]
        S *= np.exp(g[at])
        S += beta[at] * np.outer(k[at], v[at] - S.T @ k[at])
        y[at] = S.T @ q[at] / np.sqrt(q.shape[-1])
    return y, state


def delta_inputs(make, time, decay=-0.5):
    vectors = make(2, time, 2, 3), make(2, time, 2, 3, low=-0.6, high=0.6), make(2, time, 2, 4)
    gates = make(2, time, 2, low=decay, high=0), make(2, time, 2, low=0, high=1)
    return *vectors, *gates, make(2, 2, 3, 4)


def with_resets(make):
    q, k, v, g, beta, state = delta_inputs(make, 9)
    g[:, 2], g[:, 5] = -np.inf, -1e4
    return q, k, v, g, beta, state


def keeping_width(function):
    """A recurrence whose state, which is float32 for halves, is rounded like its outputs."""

    def rounded(*operands):
        y, state = function(*operands[:-1], state=operands[-1])
        return y, state.astype(y.dtype)

    return rounded


def lloyd(points, centers):
    centers, labels = centers.copy(), cdist(points, centers).argmin(1)
    for steps in itertools.count(1):
        for cluster in np.unique(labels):
            centers[cluster] = points[labels == cluster].mean(0)
        previous, labels = labels, cdist(points, centers).argmin(1)
        if (previous == labels).all():
            return centers, labels, ((points - centers[labels]) ** 2).sum(), steps, True


def pagerank(edges, weights, teleport, damping):
    """By a dense solve."""
    links, p = np.zeros((len(teleport),) * 2), teleport / teleport.sum()
    np.add.at(links, tuple(edges.T), weights)
    links[links.sum(1) == 0] = p
    walk = links / links.sum(1, keepdims=True)
    return np.linalg.solve(np.eye(len(p)) - damping * walk.T, (1 - damping) * p)


def graph(make, edges):
    sizes = make(edges, low=0.1), make(7, low=0.1), make(low=0.3, high=0.6)
    return np.stack([make.indices(edges, high=5), make.indices(edges, high=7)], 1), *sizes


def greedy(logits, **options):
    return nn.sample_logits(ft.random.key(0), logits, **options)


def nudged(make):
    """Floats, and others that are 0, 1, 2, ... steps above them. Some cross zero."""
    x = np.array([1, -0.0, 0, -1, 2, -3, np.finfo(make.dtype).smallest_subnormal * -2], make.dtype)
    y = x.copy()
    for start in range(1, len(x)):
        y[start:] = np.nextafter(y[start:], np.inf)
    return [(x, y)]


KEPT = np.asarray(ft.random.uniform(ft.random.key(3), (3, 5), np.float32)) < 0.75
SLOPES = 2.0 ** -np.array([2, 4, 6, 8, 1, 3])
WIDE = (np.float32, np.float64)

SPECS = [
    OpSpec(
        "bias_add",
        nn.bias_add,
        np.add,
        lambda make: [(make(3, 2, 5), make(5)), (make(0, 5), make(5))],
        FLOATS,
        bad_inputs=[((ones(3, 5), ones(1)), ValueError, "`bias` must have the axes")],
    ),
    OpSpec(
        "linear",
        nn.linear,
        lambda x, w, b: np.einsum("...i,oi->...o", x, w) + b,
        lambda make: [(make(3, 2, 5), make(7, 5), make(7)), (make(5), make(1, 5), make(1))],
        FLOATS,
        bad_inputs=[((ones(3, 5), ones(5, 7)), ValueError, "(?s)`weight`.*inputs = 5")],
    ),
    OpSpec(
        "embedding",
        nn.embedding,
        embedding,
        lambda make: [
            (make(5, 3), make.indices(2, 7, high=5)),
            (make(5, 3), ids(-1, 5, 4, 2**31 - 1, -(2**31))),
            (make(300, 3), np.array([255, 0], np.uint8)),
        ],
        FLOATS,
        bad_inputs=[((ones(5, 3), ones(2)), TypeError, "`ids` must hold integers")],
    ),
    OpSpec(
        "tied_embeddings",
        lambda table, ids: nn.tied_embeddings(nn.embedding(table, ids), table),
        lambda table, ids: table[ids] @ table.T,
        lambda make: [(make(5, 3), make.indices(7, high=5))],
    ),
    OpSpec(
        "absolute_position",
        nn.absolute_position,
        lambda x, table, offset: x + embedding(table, offset + np.arange(x.shape[-2])),
        lambda make: [(make(2, 3, 5), make(7, 5), 4), (make(3, 5), make(7, 5), np.int32(2))],
        bad_inputs=[
            ((ones(3, 5), ones(7, 5), 5), ValueError, "`table` has 7 rows"),
            ((ones(3, 5), ones(7, 5), -1), ValueError, "`offset` must be at least 0"),
        ],
    ),
    OpSpec(
        "swiglu",
        nn.swiglu,
        lambda gate, value: gate * sp.expit(gate) * value,
        lambda make: [(make(3, 5), make(3, 5)), (make(9, low=-200, high=200), make(9))],
        FLOATS,
        bad_inputs=[((ones(3, 5), ones(3, 4)), ValueError, "`value`")],
    ),
    OpSpec(
        "dropout",
        lambda x, rate: nn.dropout(ft.random.key(3), x, rate),
        lambda x, rate: np.where(KEPT, x / 0.75, 0),
        lambda make: [(make(3, 5), 0.25), (np.full((3, 5), np.inf, make.dtype), np.float32(0.25))],
        (np.float32, *FLOATS[2:]),
        differentiable=False,  # float64 draws another mask; tests/api has the gradient
        bad_inputs=[((ones(3), p), ValueError, "`rate` must be") for p in (1, -0.1, np.nan)],
    ),
    OpSpec(
        "conv1d",
        lambda x, w, b, s, p, d, g: nn.conv1d(x, w, b, stride=s, padding=p, dilation=d, groups=g),
        conv1d,
        lambda make: [
            (make(3, 4, 9), make(6, 2, 3), make(6), 2, (3, 1), 2, 2),
            (make(3, 5), make(3, 1, 4), make(3), 1, (3, 0), 1, 3),
        ],
        FLOATS,
        bad_inputs=[
            ((ones(4, 9), ones(6, 2, 3), None, 1, 0, 1, 3), ValueError, "`groups` = 3"),
            ((ones(4, 9), ones(6, 4, 3), None, 0, 0, 1, 1), ValueError, "`stride`"),
            ((ones(4, 9), ones(6, 4, 3), None, 1, -1, 1, 1), ValueError, "`padding`"),
            ((ones(4, 9), ones(6, 4, 3), None, 1, 0, 5, 1), ValueError, "`weight` spans 11"),
        ],
    ),
    OpSpec(
        "layer_norm",
        nn.layer_norm,
        lambda x, scale, bias: normalized(x, -1) * scale + bias,
        lambda make: [(make(3, 7), make(7), make(7)), (make(2, 2, 67) * 500, make(67), make(67))],
        FLOATS,
        bad_inputs=[((ones(3, 7), ones(3)), ValueError, "`scale`")],
    ),
    OpSpec(
        "rms_norm",
        nn.rms_norm,
        lambda x, scale: scale * x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6),
        lambda make: [(make(3, 7), make(7)), (make(67) * 500, make(67)), (make(3) * 0, make(3))],
        FLOATS,
    ),
    OpSpec(
        "batch_norm",
        lambda x, scale, bias, *running: nn.batch_norm(x, scale, bias, running),
        batch_norm,
        lambda make: running(make, 2, 3, 5),
        bad_inputs=[((ones(1, 3), *[ones(3)] * 4), ValueError, "two values for each channel")],
    ),
    OpSpec(
        "batch_norm_evaluation",
        lambda x, a, b, *running: nn.batch_norm(x, a, b, running, training=False, axis=-1)[0],
        lambda x, scale, bias, mean, v: scale * (x - mean) / np.sqrt(v + 1e-5) + bias,
        lambda make: running(make, 5, 3),
        FLOATS,
    ),
    OpSpec(
        "rope",
        lambda x, positions, interleaved: nn.rope(x, positions, interleaved=interleaved),
        rope,
        lambda make: [
            (make(2, 3, 2, 6), make.indices(2, 3, high=50), False),
            (make(2, 3, 1, 10), ids(0, 1000, 10_000), True),
        ],
        FLOATS,
        bad_inputs=[
            ((ones(3, 2, 5), None, False), ValueError, "even number of features in `x`"),
            ((ones(3, 2, 4), ids(0, 1), False), ValueError, "`positions`"),
        ],
    ),
    OpSpec(
        "alibi_bias",
        lambda offset, heads: nn.alibi_bias(heads, 3, 5, offset=offset),
        lambda offset, heads: (
            -np.multiply.outer(
                SLOPES[:heads], abs(np.subtract.outer(offset + np.arange(3), np.arange(5)))
            )
        ),
        lambda make: [(make.indices(high=3), 6), (np.int32(0), 4)],
        differentiable=False,
        bad_inputs=[((0, 0), ValueError, "`num_heads` must be at least 1")],
    ),
    OpSpec(
        "cross_entropy_labels",
        nn.cross_entropy,
        label_loss,
        lambda make: [
            (make(2, 3, 5), make.indices(2, 3, high=5)),
            (make(4, 5) * 5000, ids(0, -1, 5, 4)),
        ],
        FLOATS,
        bad_inputs=[((ones(3, 5), ids(0, 1)), ValueError, "`targets`")],
    ),
    OpSpec(
        "cross_entropy_distributions",
        nn.cross_entropy,
        lambda z, t: -np.where(t == 0, 0, t * sp.log_softmax(z, -1)).sum(-1),
        lambda make: [
            (make(3, 5), make(3, 5, low=0, high=0.4)),
            (np.array([-np.inf, 1, 2], make.dtype), np.array([0, 0.5, 0.5], make.dtype)),
        ],
        FLOATS,
    ),
    OpSpec(
        "sample_logits",
        lambda z: [greedy(z, temperature=0), greedy(z, top_k=1), greedy(z, top_p=1e-6)],
        lambda z: [z.argmax(-1)] * 3,
        lambda make: [(make(3, 7),), (np.array([-np.inf, 2, 2], make.dtype),)],
        FLOATS[::3],
        differentiable=False,
    ),
    OpSpec(
        "selective_scan",
        keeping_width(nn.selective_scan),
        selective_scan,
        lambda make: [scan_inputs(make, 3), scan_inputs(make, 0), scan_inputs(make, 67, ())],
        FLOATS[::3],
        bad_inputs=[
            (
                (ones(5, 3), ones(5, 3), ones(3, 2), ones(4, 2), ones(5, 2), None, None),
                ValueError,
                "(?s)`B` must.*time = 5, states = 2",
            )
        ],
    ),
    OpSpec(
        "gated_delta_net",
        keeping_width(nn.gated_delta_net),
        gated_delta_net,
        lambda make: [
            delta_inputs(make, 3),
            delta_inputs(make, 0),
            with_resets(make),
            delta_inputs(make, 131, decay=-0.05),
        ],
        FLOATS[::3],
        bad_inputs=[((*[ones(5, 2, 3)] * 3, ones(5, 2), ones(5), None), ValueError, "`beta`")],
    ),
    OpSpec(
        "pairwise_sq_distances",
        algorithms.pairwise_sq_distances,
        lambda x, y: cdist(x, y, "sqeuclidean"),
        lambda make: [(make(5, 3), make(7, 3)), (make(19, 33) + 1000, make(3, 33) + 1000)],
        FLOATS,
        bad_inputs=[((ones(5, 3), ones(7, 2)), ValueError, "`y`")],
    ),
    OpSpec(
        "kmeans",
        algorithms.kmeans,
        lloyd,
        lambda make: [
            (make(11, 2), make(3, 2)),
            (make(70, 3), np.array([[0, 0, 0], [0, 0, 0], [50, 50, 50]], make.dtype)),
        ],
        WIDE,
        bad_inputs=[
            ((ones(5, 2), 6), ValueError, "`clusters` is 6"),
            ((ones(5, 2), 0), ValueError, "`clusters` must be at least 1"),
            ((ones(5, 2), 2), ValueError, "needs a `key`"),
            ((ones(5), 2), ValueError, "`points`"),
        ],
    ),
    OpSpec(
        "pagerank",
        lambda e, w, p, d: algorithms.pagerank(e, 7, weights=w, personalization=p, damping=d),
        pagerank,
        lambda make: [graph(make, 13), graph(make, 0)],
        WIDE,
        bad_inputs=[
            ((ids([0, 7]), None, None, 0.5), ValueError, "`edges` must hold nodes from 0 to 6"),
            ((ids([-1, 0]), None, None, 0.5), ValueError, "`edges` must hold nodes"),
            ((ids([0, 1, 2]), None, None, 0.5), ValueError, "`edges` must have the axes"),
            ((ids([0, 1]), -ones(1), None, 0.5), ValueError, "`weights`"),
            ((ids([0, 1]), None, 0 * ones(7), 0.5), ValueError, "`personalization`"),
            ((ids([0, 1]), None, None, 1.0), ValueError, "`damping`"),
        ],
    ),
    OpSpec(
        "ulp_distance",
        lambda a, b: testing.ulp_distance(a, b).astype(np.int32),
        lambda a, b: np.arange(7, dtype=np.int32),
        nudged,
        FLOATS[:3],
        differentiable=False,
        bad_inputs=[((ones(2), np.ones(2, np.float16)), TypeError, "one floating type")],
    ),
]
