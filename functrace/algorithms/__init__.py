"""Classical algorithms, written so that they compile, batch and differentiate."""

from functrace.algorithms._clustering import KMeansResult, kmeans, pairwise_sq_distances
from functrace.algorithms._pagerank import pagerank

__all__ = ["KMeansResult", "kmeans", "pagerank", "pairwise_sq_distances"]
