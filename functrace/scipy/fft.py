"""Cosine transforms, under the names of `jax.scipy.fft`."""

from functrace.scipy._cosine import dct, dctn, idct, idctn

__all__ = ["dct", "dctn", "idct", "idctn"]
