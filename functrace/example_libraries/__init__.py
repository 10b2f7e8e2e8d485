"""The two small libraries on which many JAX tutorials stand. New code has `optim` and `nn`."""

from functrace.example_libraries import optimizers, stax

__all__ = ["optimizers", "stax"]
