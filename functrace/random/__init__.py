"""Random numbers from explicit keys. The same key gives the same bits as in JAX."""

# ruff: noqa: F403
from functrace import _exports
from functrace.core import replay as _replay
from functrace.random._basic import *
from functrace.random._continuous import *
from functrace.random._counts import *
from functrace.random._gamma import *
from functrace.random._keys import *
from functrace.random._selection import *

_exports.list_public_names(globals())
_replay.replay_public_functions(globals())
