"""JAX's internal names, for the libraries that import them, built on functrace's own design.

`modules/` mirrors JAX's module paths. A file there is either a whole module that functrace lacks,
or the extra names of one that it has (see `_exports.add_jax_names`). Python may load such a file
under two names, so it only re-exports: classes, tables and other state live beside `modules/`.
"""

JAX_VERSION_INFO = (0, 10, 2)
JAX_VERSION = ".".join(map(str, JAX_VERSION_INFO))
