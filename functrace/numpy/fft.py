"""Fourier transforms, under the names of `jax.numpy.fft`."""

# ruff: noqa: F403
from functrace import _exports
from functrace.core import replay as _replay
from functrace.numpy._fourier import *

_exports.list_public_names(globals())
_replay.replay_public_functions(globals())
