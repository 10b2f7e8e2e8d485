"""The names that libraries import from `jax.experimental.sparse`."""

from functrace._jax_compat.absent import absent, absent_decorator

BCOO = absent("jax.experimental.sparse.BCOO")
BCSR = absent("jax.experimental.sparse.BCSR")
JAXSparse = absent("jax.experimental.sparse.JAXSparse")
sparsify = absent_decorator("jax.experimental.sparse.sparsify")
