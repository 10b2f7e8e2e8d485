"""The invariants of k-means and PageRank, and their behaviour at scale."""

import numpy as np
import pytest
import scipy.sparse
from scipy.spatial.distance import cdist

import functrace as ft
import functrace.numpy as jnp
from functrace.algorithms import kmeans, pagerank, pairwise_sq_distances
from tests.ops.tables import catalogue
from tests.support.arrays import close
from tests.support.drawing import floats, given, integers, number, seeds


@given(floats(19, 5, low=999, high=1001))
def test_distances_of_near_points(run, x):
    distances = run(lambda x: pairwise_sq_distances(x, x), x)
    assert not distances.diagonal().any()
    np.testing.assert_allclose(distances, cdist(x, x, "sqeuclidean"), 1e-6)


@given(seeds, floats(40, 2))
def test_kmeans(run, seed, points):
    def compute(seed, points):
        fit = lambda steps: kmeans(points, 4, key=ft.random.key(seed), max_steps=steps)
        return ft.vmap(fit)(jnp.array([0, 1, 2, 3, 300]))

    centers, labels, inertia, _, converged = run(compute, seed, points)
    assert inertia.min() >= 0 and (np.diff(inertia) <= 1e-5 * inertia[0]).all()
    assert converged[-1] and not converged[0]
    assert all((center == points).all(1).any() for center in centers[0])
    for stage, chosen in zip(centers, labels):
        close(np.linalg.norm(points - stage[chosen], axis=1), cdist(points, stage).min(1))
    for cluster in np.unique(labels[-1]):
        close(centers[-1, cluster], points[labels[-1] == cluster].mean(0))


def test_kmeans_finds_small_far_clusters_and_keeps_its_digits():
    rng = np.random.default_rng(0)
    sizes, places = [200_000, 20, 20], np.array([[1e3], [2e4], [-2e4]])
    points = np.float32(np.repeat(places, sizes, 0) + rng.standard_normal((sum(sizes), 1)))
    result = kmeans(points, 3, key=ft.random.key(0))
    assert sorted(np.bincount(result.labels)) == sorted(sizes)
    close(result.centers[result.labels[0]], points[: sizes[0]].mean(dtype=np.float64), 1e-7)


def test_memory_is_far_below_points_times_centers():
    points, centers = (ft.ShapeDtypeStruct((n, 16), jnp.float32) for n in (100_000, 512))
    compiled = ft.jit(kmeans).lower(points, centers).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 100_000 * 512 * 4 / 8


@given(integers(25, 2, high=9), number(0, 0.95))
def test_pagerank(run, edges, damping):
    def compute(edges, damping):
        return [pagerank(edges, 9, damping=damping, max_steps=n) for n in (2, 3, None)]

    ranks = np.array(run(compute, edges, damping))
    assert ranks.min() >= 0
    close(ranks.sum(1), 1, 1e-6)
    errors = abs(ranks - catalogue.pagerank(edges, 1, np.ones(9), float(damping))).sum(1)
    assert errors[1] <= damping * errors[0] + 2e-7 and errors[2] < 2e-7


def test_a_cycle_is_uniform_and_has_the_right_gradient():
    """Its ranks converge at once, but their derivatives do not."""
    edges, one = np.stack([np.arange(7), np.roll(np.arange(7), 1)], 1), np.ones(7)
    close(pagerank(edges, 7), 1 / 7, 1e-7)
    found = ft.grad(lambda p: pagerank(edges, 7, personalization=p)[0])(one)
    first = lambda p: catalogue.pagerank(edges, 1, p, 0.85)[0]
    close(
        found, [(first(one + step) - first(one - step)) / 2e-5 for step in 1e-5 * np.eye(7)], 1e-6
    )


def test_a_million_edges_with_a_hub():
    nodes, rng = 100_000, np.random.default_rng(0)
    edges = rng.integers(0, nodes, (10**6, 2), np.int32)
    edges[::2, 1] = 0
    ranks = np.asarray(pagerank(edges, nodes), np.float64)
    links = scipy.sparse.coo_array((np.ones(len(edges)), tuple(edges.T)), (nodes, nodes))
    outflow = links.sum(1)
    followed = links.T @ (ranks / np.maximum(outflow, 1)) + ranks[outflow == 0].sum() / nodes
    assert abs(0.85 * followed + 0.15 / nodes - ranks).sum() < 2e-7


def test_a_bad_traced_edge_gives_nan():
    assert jnp.isnan(ft.jit(lambda edges: pagerank(edges, 2))(np.array([[0, 2]]))).all()


@pytest.mark.filterwarnings("error")
def test_many_shapes_give_no_warning_about_our_own_compiling():
    for rows in range(1, 10):
        assert pairwise_sq_distances(np.ones((rows, 2)), np.zeros((1, 2))).sum() == 2 * rows
