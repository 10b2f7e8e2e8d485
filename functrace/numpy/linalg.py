"""Linear algebra on stacks of matrices, under the names of `jax.numpy.linalg`."""

from functrace.core import replay as _replay
from functrace.numpy._array_api_products import cross, diagonal, multi_dot, outer, trace
from functrace.numpy._determinants import det, slogdet
from functrace.numpy._factorizations import (
    cholesky,
    eig,
    eigh,
    eigvals,
    eigvalsh,
    lstsq,
    matrix_rank,
    pinv,
    qr,
    svd,
    svdvals,
)
from functrace.numpy._linear_systems import (
    inv,
    matrix_power,
    solve,
    tensorinv,
    tensorsolve,
)
from functrace.numpy._matmul import matmul
from functrace.numpy._norms import cond, matrix_norm, norm, vector_norm
from functrace.numpy._shapes import matrix_transpose
from functrace.numpy._tensor_products import tensordot, vecdot

__all__ = [
    "cholesky",
    "cond",
    "cross",
    "det",
    "diagonal",
    "eig",
    "eigh",
    "eigvals",
    "eigvalsh",
    "inv",
    "lstsq",
    "matmul",
    "matrix_norm",
    "matrix_power",
    "matrix_rank",
    "matrix_transpose",
    "multi_dot",
    "norm",
    "outer",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "svd",
    "svdvals",
    "tensordot",
    "tensorinv",
    "tensorsolve",
    "trace",
    "vecdot",
    "vector_norm",
]
_replay.replay_public_functions(globals())
