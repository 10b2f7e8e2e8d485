"""Sampling an array between its elements."""

from functrace.scipy._grids import map_coordinates

__all__ = ["map_coordinates"]
