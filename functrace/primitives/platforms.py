"""The one value that depends on the device that a program is compiled for."""

import numpy as np

from functrace.core import dtypes
from functrace.core.conversion import scalar
from functrace.core.primitive import Primitive
from functrace.core.types import ArrayType

# A composite, so that it stays until the device is known. The CPU's back ends lower it to True.
runs_on_cpu = Primitive(
    "runs_on_cpu",
    lambda: ArrayType((), dtypes.bool_),
    lambda xp: xp.asarray(xp is np),
    decompose=lambda: scalar(False, dtypes.bool_),
    composite=True,
)
