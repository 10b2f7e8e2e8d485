"""Clustering. For k-means itself, see `functrace.algorithms`."""

from functrace.scipy.cluster import vq

__all__ = ["vq"]
