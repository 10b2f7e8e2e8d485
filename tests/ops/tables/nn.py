"""Activations, normalizations and attention."""

import numpy as np
import scipy.special as sp

from functrace import jvp, nn
from tests.ops.spec import FLOATS, OpSpec

softplus = lambda x: np.logaddexp(x, 0)
elu = lambda x, alpha=1.0: np.where(x > 0, x, alpha * np.expm1(x))
hard_sigmoid = lambda x: np.clip(x + 3, 0, 6) / 6

ACTIVATIONS = {
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "leaky_relu": lambda x: np.where(x < 0, x / 100, x),
    "hard_tanh": lambda x: np.clip(x, -1, 1),
    "hard_sigmoid": hard_sigmoid,
    "hard_silu": lambda x: x * hard_sigmoid(x),
    "sigmoid": sp.expit,
    "silu": lambda x: x * sp.expit(x),
    "softplus": softplus,
    "log_sigmoid": sp.log_expit,
    "mish": lambda x: x * np.tanh(softplus(x)),
    "elu": elu,
    "selu": lambda x: 1.0507009873554805 * elu(x, 1.6732632423543772),
    "gelu": lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
    "soft_sign": lambda x: x / (1 + abs(x)),
    "squareplus": lambda x: (x + np.sqrt(x * x + 4)) / 2,
    "sparse_plus": lambda x: np.where(x >= 1, x, np.maximum(x + 1, 0) ** 2 / 4),
    "sparse_sigmoid": lambda x: np.clip(x + 1, 0, 2) / 2,
}


def pointwise(make):
    return [(make(3, 5, low=-7, high=7),), (np.array([0, -200, 200, np.nan]).astype(make.dtype),)]


def logits(make):
    odd = np.array([[-np.inf, -np.inf], [-np.inf, 1], [900, 896]]).astype(make.dtype)
    return [(make(3, 5),), (odd,)]


def masked(make):
    mask = make.mask(3, 5) | (np.arange(5) < 2)
    spoiled = np.where(mask, make(3, 5), np.nan).astype(make.dtype)
    return [(make(3, 5), mask), (spoiled, mask)]


def shifted(x):
    return x - x.max(-1, keepdims=True)


def hidden(x, mask):
    return np.where(mask, x, -np.inf)


def attention(q, k, v, bias=0.0, visible=True, scale=None):
    k, v = (np.repeat(x, q.shape[-2] // k.shape[-2], -2) for x in (k, v))
    scores = np.einsum("...tnh,...snh->...nts", q, k) * (scale or q.shape[-1] ** -0.5) + bias
    weights = sp.softmax(np.where(visible, scores, -1e30), -1)
    return np.einsum("...nts,...snh->...tnh", weights, v)


def heads(make):
    return make(2, 5, 4, 3), make(2, 7, 2, 3), make(2, 7, 2, 3)


ROW, COLUMN = np.ogrid[:5, :7]
LENGTHS = np.array([3, 5], np.int32)
INSIDE = lambda index: index < LENGTHS[:, None, None, None]
ones = lambda *shape: np.ones(shape, np.float32)

SPECS = [
    *[OpSpec(name, getattr(nn, name), f, pointwise, FLOATS) for name, f in ACTIVATIONS.items()],
    OpSpec("gelu_exact", lambda x: nn.gelu(x, False), lambda x: x * sp.ndtr(x), pointwise, FLOATS),
    OpSpec("celu", lambda x: nn.celu(x, 2.0), lambda x: 2 * elu(x / 2), pointwise, FLOATS),
    OpSpec(
        "log1mexp",
        nn.log1mexp,
        lambda x: np.log(-np.expm1(-x)),
        lambda make: [(make(3, 5, low=0.1),), (make(3, low=1e-12, high=1e-10),)],
    ),
    OpSpec(
        "glu",
        nn.glu,
        lambda x: x[:, :3] * sp.expit(x[:, 3:]),
        lambda make: [(make(3, 6),)],
        bad_inputs=[((ones(3),), ValueError, "even length")],
    ),
    OpSpec("softmax", nn.softmax, lambda x: sp.softmax(x, -1), logits, FLOATS),
    OpSpec(
        "log_softmax",
        nn.log_softmax,
        lambda x: shifted(x) - np.log(np.exp(shifted(x)).sum(-1, keepdims=True)),
        logits,
        FLOATS,
    ),
    OpSpec(
        "softmax_where",
        lambda x, mask: nn.softmax(x, where=mask),
        lambda x, mask: np.where(mask, sp.softmax(hidden(x, mask), -1), 0),
        lambda make: [*masked(make), (make(2, 3), np.zeros((2, 3), bool))],
    ),
    OpSpec(
        "log_softmax_where",
        lambda x, mask: nn.log_softmax(x, where=mask),
        lambda x, mask: sp.log_softmax(hidden(x, mask), -1),
        masked,
    ),
    OpSpec(
        "logmeanexp",
        lambda x, mask: nn.logmeanexp(x, 1, mask),
        lambda x, mask: np.log(np.exp(x).mean(1, where=mask)),
        masked,
    ),
    OpSpec(
        "standardize",
        lambda x: [nn.standardize(x, algorithm=name) for name in ("fast", "stable")],
        lambda x: [(x - x.mean(-1)[:, None]) / np.sqrt(x.var(-1)[:, None] + 1e-5)] * 2,
        lambda make: [(make(3, 5),)],
    ),
    OpSpec(
        "one_hot",
        lambda x: nn.one_hot(x, 300, dtype=np.float32, axis=1),
        lambda x: (x[:, None] == np.arange(300)[:, None]).astype(np.float32),
        lambda make: [(make(3, 5),)],
        (np.int32, np.int8, np.uint8),
    ),
    OpSpec(
        "scaled_matmul",
        nn.scaled_matmul,
        lambda a, b, s, t: (a * s.repeat(3, 2)) @ (b * t.repeat(3, 2)).swapaxes(1, 2),
        lambda make: [(make(2, 3, 6), make(2, 5, 6), make(2, 3, 2), make(2, 5, 2))],
        differentiable=False,
    ),
    OpSpec(
        "attention",
        nn.dot_product_attention,
        attention,
        lambda make: [heads(make), tuple(x[0] for x in heads(make))],
        FLOATS,
        bad_inputs=[
            ((ones(5, 3, 2), ones(5, 2, 2), ones(5, 2, 2)), ValueError, "K divides N"),
            ((*[ones(5, 2, 2)] * 3, ones(4, 5)), ValueError, "`bias`"),
            ((*[ones(5, 2, 2)] * 3, None, ones(5, 5)), TypeError, "must be boolean"),
        ],
    ),
    OpSpec(
        "attention_tangent",
        lambda q, k, v: jvp(nn.flash_attention, (q, k, v), (q, v, k))[1],
        lambda q, k, v: (
            sum(h * attention(q + h * q, k + h * v, v + h * k) for h in (1e-5, -1e-5)) / 2e-10
        ),
        lambda make: [heads(make)],
        [np.dtype(np.float32)],
    ),
    OpSpec(
        "attention_masked",
        lambda *xs: nn.dot_product_attention(*xs, scale=0.3, is_causal=True),
        lambda q, k, v, bias, mask: attention(q, k, v, bias, mask & (COLUMN <= ROW), 0.3),
        lambda make: [(*heads(make), make(4, 5, 7), make.mask(2, 1, 5, 7))],
    ),
    OpSpec(
        "attention_windowed",
        lambda *xs: nn.dot_product_attention(
            *xs,
            query_seq_lengths=LENGTHS,
            key_value_seq_lengths=LENGTHS,
            local_window_size=(1, 2),
        ),
        lambda *xs: (
            attention(*xs, visible=INSIDE(COLUMN) & (abs(COLUMN - ROW - 0.5) < 2))
            * INSIDE(ROW[..., None])
        ),
        lambda make: [heads(make)],
    ),
]
