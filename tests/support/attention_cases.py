"""Attention in float64 NumPy with the whole score matrix, and the cases that are held to it."""

import numpy as np
import scipy.special as sp

import functrace as ft
from functrace import nn


def visible_keys(shape, mask=True, is_causal=False, local_window_size=None, key_lengths=None):
    row, column = np.ogrid[: shape[2], : shape[3]]
    seen = np.broadcast_to(mask, shape) & ((column <= row) | (not is_causal))
    if local_window_size:
        seen = (
            seen & (row - local_window_size[0] <= column) & (column <= row + local_window_size[1])
        )
    return seen if key_lengths is None else seen & (column < key_lengths[:, None, None, None])


def reference(q, k, v, dy, bias=None, scale=None, key_value_seq_lengths=None, **hiding):
    """The output, then the gradients of <output, dy> in q, k, v and any bias."""
    q, k, v, dy = (np.asarray(x, np.float64).swapaxes(1, 2) for x in (q, k, v, dy))
    group, scale = q.shape[1] // k.shape[1], scale or q.shape[3] ** -0.5
    k, v = (np.repeat(x, group, 1) for x in (k, v))
    scores = q @ k.mT * scale + (0 if bias is None else np.asarray(bias, np.float64))
    seen = visible_keys(scores.shape, key_lengths=key_value_seq_lengths, **hiding)
    weights = sp.softmax(np.where(seen, scores, -1e300), -1)
    d_weights = dy @ v.mT
    d_scores = seen * weights * (d_weights - (weights * d_weights).sum(-1, keepdims=True))
    shared = lambda x: x.reshape(len(x), -1, group, *x.shape[2:]).sum(2)
    results = [weights @ v, d_scores @ k * scale, shared(d_scores.mT @ q * scale)]
    results = [x.swapaxes(1, 2) for x in (*results, shared(weights.mT @ dy))]
    if bias is not None:
        results.append(d_scores.sum(tuple(np.flatnonzero(np.equal(bias.shape, 1))), keepdims=True))
    return results


def with_gradients(q, k, v, dy, bias=None, **options):
    attend = lambda *operands: nn.flash_attention(*operands, **options)
    output, pull_back = ft.vjp(attend, q, k, v, *([] if bias is None else [bias]))
    return [output, *pull_back(dy)]


def operands(batch, queries, keys, heads, key_heads, width, dtype=np.float32):
    """q, k, v and dy."""
    rng = np.random.default_rng(0)
    per_query, per_key = (batch, queries, heads, width), (batch, keys, key_heads, width)
    return [rng.normal(size=s).astype(dtype) for s in (per_query, per_key, per_key, per_query)]


def variants(batch, queries, keys, heads):
    """Keyword arguments by name. Several leave some queries with no key to see."""
    rng = np.random.default_rng(1)
    normal = lambda *shape: rng.normal(size=shape).astype(np.float32)
    mask = (rng.random((batch, 1, queries, keys)) < 0.6) & (rng.random((queries, 1)) < 0.8)
    return {
        "plain": {},
        "causal": {"is_causal": True, "scale": -0.3},
        "window": {"local_window_size": (queries // 4, keys // 5)},
        "window ahead": {"local_window_size": (-2, keys // 2)},
        "lengths": {"key_value_seq_lengths": np.arange(batch) * (keys - 2) // max(batch - 1, 1)},
        "mask and bias": {"mask": mask, "bias": normal(1, heads, queries, keys), "is_causal": True},
        "key bias": {"bias": normal(batch, 1, 1, keys), "mask": mask[:1, :, :, :1]},
    }


def assert_all_close(found, expected, tolerance):
    """The tolerance is relative to each array's largest element."""
    for x, y in zip(found, expected, strict=True):
        assert x.shape == y.shape
        bound = tolerance * max(np.abs(y).max(initial=0), 1)
        np.testing.assert_allclose(np.asarray(x, np.float64), y, rtol=0, atol=bound)
