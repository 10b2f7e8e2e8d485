"""Shorthand for rows that call a function of functrace.numpy and its namesake in NumPy."""

import numpy as np

import functrace.numpy as jnp
from tests.ops.spec import OpSpec


def namesake(name, samples, *, variant="", reference=None, keywords=None, **fields):
    """Lists in a sample that hold no arrays are passed on unchanged, as are other plain values."""
    keywords = keywords or {}
    return OpSpec(
        f"{name}_{variant}" if variant else name,
        lambda *args: getattr(jnp, name)(*args, **keywords),
        reference or (lambda *args: getattr(np, name)(*args, **keywords)),
        samples,
        **fields,
    )
