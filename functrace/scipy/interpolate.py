"""Interpolation on a grid."""

from functrace.scipy._grids import RegularGridInterpolator

__all__ = ["RegularGridInterpolator"]
