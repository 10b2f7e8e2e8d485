"""The libraries that define these kernels, as oracles. They take long to import."""

import importlib

import numpy as np
import pytest

import functrace as ft
from functrace import algorithms, nn
from tests.support.arrays import close, normal

pytestmark = pytest.mark.usefixtures("thorough")


@pytest.fixture
def model_code(transformers):
    return lambda name: importlib.import_module(f"transformers.models.{name}.modeling_{name}")


def test_layers(torch):
    F, T = torch.nn.functional, torch.tensor
    x, w, (scale, bias), labels = normal(3, 4, 9), normal(6, 2, 3), normal(2, 9), np.arange(4)
    close(nn.layer_norm(x, scale, bias), F.layer_norm(T(x), [9], T(scale), T(bias)))
    close(nn.rms_norm(x, scale), F.rms_norm(T(x), [9], T(scale), 1e-6))
    close(nn.cross_entropy(x[0], labels), F.cross_entropy(T(x[0]), T(labels), reduction="none"))
    options = {"stride": 2, "padding": 2, "dilation": 3, "groups": 2}
    close(nn.conv1d(x, w, bias[:6], **options), F.conv1d(T(x), T(w), T(bias[:6]), **options))
    layer, (y, running) = torch.nn.BatchNorm1d(4, affine=False), nn.batch_norm(x)
    close(y, layer(T(x)))
    close(running, [layer.running_mean, layer.running_var])
    close(nn.batch_norm(x, running=running, training=False)[0], layer.eval()(T(x)))


def test_rope(torch, model_code):
    x, angles = normal(1, 5, 2, 8), torch.outer(torch.arange(5.0), 1e4 ** -(torch.arange(4) / 4))
    angles, heads = torch.cat([angles, angles], -1)[None], torch.tensor(x)
    turned = model_code("llama").apply_rotary_pos_emb(heads, heads, angles.cos(), angles.sin(), 2)
    close(nn.rope(x), turned[0])


@pytest.mark.parametrize("heads", [1, 8, 12, 25])
def test_alibi(torch, model_code, heads):
    theirs = model_code("bloom").build_alibi_tensor(torch.ones(1, 6), heads, torch.float32)
    past = np.tri(6, dtype=bool)
    expected = nn.softmax(np.broadcast_to(theirs, (heads, 6, 6)), where=past)
    close(nn.softmax(nn.alibi_bias(heads, 6), where=past), expected)


def test_gated_delta_net(torch, model_code):
    q, k, v = normal(3, 2, 100, 3, 8) / 3
    operands = q, k, v, -abs(normal(2, 100, 3)) / 5, np.asarray(nn.sigmoid(normal(2, 100, 3)))
    rule = model_code("qwen3_next").torch_recurrent_gated_delta_rule
    theirs = rule(*map(torch.tensor, operands), initial_state=None, output_final_state=True)
    for ours, expected in zip(nn.gated_delta_net(*operands), theirs, strict=True):
        close(ours, expected)


def test_sampling(torch, transformers):
    logits = normal(1, 30)
    scores = transformers.TopKLogitsWarper(12)(None, torch.tensor(logits) / 1.5)
    survivors = np.flatnonzero(transformers.TopPLogitsWarper(0.8)(None, scores).isfinite())
    rows = np.repeat(logits, 2000, 0)
    drawn = nn.sample_logits(ft.random.key(0), rows, temperature=1.5, top_k=12, top_p=0.8)
    np.testing.assert_array_equal(np.unique(drawn), survivors)


def test_pagerank():
    networkx = pytest.importorskip("networkx")
    graph = networkx.gnm_random_graph(200, 400, seed=0, directed=True)
    expected = networkx.pagerank(graph, tol=1e-13, max_iter=1000)
    close(algorithms.pagerank(np.array(graph.edges), 200), [expected[n] for n in range(200)], 1e-7)


def test_kmeans():
    cluster = pytest.importorskip("sklearn.cluster")
    points = normal(500, 3)
    theirs = cluster.KMeans(5, init=points[:5], n_init=1, tol=0).fit(points)
    ours = algorithms.kmeans(points, points[:5])
    np.testing.assert_array_equal(ours.labels, theirs.labels_)
    close(ours.centers, theirs.cluster_centers_)
    close(ours.inertia, theirs.inertia_)
