"""Each primitive's index map names the element that its eager implementation gives."""

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace.kernels.ir.affine import Index, IndexGraph
from functrace.primitives import movement, windows
from functrace.primitives.index_maps import operand_reads

MOVES = {
    "broadcast": lambda x: movement.broadcast(x, shape=(2, 4, 3, 6)),
    "reshape": lambda x: movement.reshape(x, shape=(3, 1, 8)),
    "transpose": lambda x: movement.transpose(x, axes=(2, 0, 1)),
    "flip": lambda x: movement.flip(x, axes=(2,)),
    "slice": lambda x: movement.slice_(x, starts=(1, 0, 1), steps=(1, 1, 2), shape=(2, 1, 3)),
    "unfold": lambda x: windows.unfold(x, axis=2, size=2, stride=2, dilation=3),
    "pad": lambda x: movement.pad(x, padding=((1, 0, 0), (0, 2, 0), (1, 1, 2))),
    "concat": lambda x: movement.concat(x, x, axis=0),
}


@pytest.mark.parametrize("name", MOVES)
def test_an_index_map_agrees_with_the_implementation(name):
    x = np.arange(1, 25, dtype=np.int32).reshape(4, 1, 6)
    (equation,) = ft.make_jaxpr(MOVES[name])(x).program.equations
    for place, expected in np.ndenumerate(np.asarray(MOVES[name](jnp.asarray(x)))):
        found = operand_reads(IndexGraph(), equation, tuple(map(Index, place)))
        values = [x[tuple(i.constant for i in point)] for _, point, _ in found]
        assert values == ([expected] if expected else [])
