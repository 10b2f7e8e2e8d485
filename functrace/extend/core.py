"""Primitives of your own.

>>> import numpy as np
>>> cube = Primitive("cube")
>>> _ = cube.def_impl(lambda x: np.asarray(x) ** 3)
>>> _ = cube.def_abstract_eval(lambda x: x)
>>> _ = cube.def_jvp(lambda xs, ts: (cube.bind(*xs), 3 * xs[0] ** 2 * ts[0]))
>>> _ = cube.def_vmap(lambda xs, axes: (cube.bind(*xs), axes[0]))
"""

from functrace import _exports
from functrace.core.primitive import Linear, Primitive

__all__ = ["Linear", "Primitive"]
_exports.add_jax_names(globals())
