"""Linear algebra on stacks of matrices, under the names of `jax.numpy.linalg`."""

# ruff: noqa: F403
from functrace import _exports
from functrace.core import replay as _replay
from functrace.numpy._array_api_products import *
from functrace.numpy._determinants import *
from functrace.numpy._factorizations import *
from functrace.numpy._linear_systems import *
from functrace.numpy._matmul import matmul as matmul
from functrace.numpy._norms import *
from functrace.numpy._shapes import matrix_transpose as matrix_transpose
from functrace.numpy._tensor_products import tensordot as tensordot
from functrace.numpy._tensor_products import vecdot as vecdot

_exports.list_public_names(globals())
_replay.replay_public_functions(globals())
