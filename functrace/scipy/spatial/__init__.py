"""Geometry in three dimensions."""

from functrace.scipy.spatial import transform

__all__ = ["transform"]
