"""`jax.extend.linear_util`."""
# ruff: noqa: F401

from functrace._jax_compat.linear_util import (
    StoreException,
    WrappedFun,
    cache,
    merge_linear_aux,
    transformation,
    transformation2,
    transformation_with_aux,
    transformation_with_aux2,
    wrap_init,
)
