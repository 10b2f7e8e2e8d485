"""Primitives that change no value, and only tell the compiler or a transform something."""

from functrace.core.dtypes import ANY
from functrace.core.primitive import Primitive
from functrace.primitives.pointwise import pointwise

# Returns its operands. CSE never merges barriers, and no result is used before every
# operand has been computed.
barrier = Primitive(
    "barrier",
    infer=lambda *operands: operands,
    impl=lambda xp, *buffers: buffers,
    multiple_results=True,
    mergeable=False,
    native=True,
)

# Gives a value a `label`, by which the policy of a checkpoint can choose to save it.
labelled = pointwise(
    "labelled",
    ANY,
    lambda xp, x, *, label: x,
    [lambda t, out, x, *, label: t],
    exact=True,
    transpose=lambda t, x, *, label: [t],
    decompose=lambda x, *, label: x,
)
