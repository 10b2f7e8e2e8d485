"""Optimizers, as pure functions on pytrees. The names that optax has keep its interface."""

# ruff: noqa: F403
from functrace import _exports
from functrace.optim import losses as losses
from functrace.optim import tree as tree
from functrace.optim import tree_utils as tree_utils
from functrace.optim._adaptive import *
from functrace.optim._base import *
from functrace.optim._cma_es import *
from functrace.optim._first_order import *
from functrace.optim._inverse_hessian import *
from functrace.optim._lbfgs import *
from functrace.optim._minimize import *
from functrace.optim._progress import *
from functrace.optim._schedules import *
from functrace.optim._status import *
from functrace.optim._steps import *
from functrace.optim._stopping import *
from functrace.optim._wrappers import *
from functrace.optim.losses import *

_exports.list_public_names(globals())
