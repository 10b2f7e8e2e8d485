"""Sparse arrays that work under jit, grad and vmap: the BCOO and BCSR formats.

They are pytrees of ordinary arrays, and their operations are gathers and scatters of those.
"""

# ruff: noqa: F403
from functrace import _exports
from functrace.experimental.sparse import _methods, linalg  # noqa: F401
from functrace.experimental.sparse._arrays import *
from functrace.experimental.sparse._compressed import *
from functrace.experimental.sparse._conversion import *
from functrace.experimental.sparse._creation import *
from functrace.experimental.sparse._derivatives import *
from functrace.experimental.sparse._indexing import *
from functrace.experimental.sparse._layouts import *
from functrace.experimental.sparse._products import *
from functrace.experimental.sparse._shapes import *
from functrace.experimental.sparse._transform import *

_exports.list_public_names(globals())
