"""Building blocks of neural networks: activations, layers, attention, losses and initializers."""

# ruff: noqa: F403, F405
from functrace import _exports
from functrace._numerics.softmax import logsumexp as logsumexp
from functrace.core import replay as _replay
from functrace.nn import initializers as initializers
from functrace.nn._activations import *
from functrace.nn._arrays import *
from functrace.nn._attention import *
from functrace.nn._layers import *
from functrace.nn._logits import *
from functrace.nn._normalization import *
from functrace.nn._positions import *
from functrace.nn._recurrences import *
from functrace.numpy import tanh as tanh

swish, hard_swish = silu, hard_silu

_exports.list_public_names(globals())
_replay.replay_public_functions(globals())
