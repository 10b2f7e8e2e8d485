"""debug.breakpoint, driven by commands from a string."""

import bdb
import io
import sys

import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace import debug, lax, random


class Console:
    def __init__(self, *commands):
        self.output = io.StringIO()
        self.streams = {"stdin": io.StringIO("\n".join(commands) + "\n"), "stdout": self.output}

    @property
    def answers(self):
        lines = self.output.getvalue().replace("(Pdb) ", "").splitlines()
        return [line for line in lines if not line.startswith((">", "->"))]


def layer(params, x, console):
    label, key = "hidden", random.key(0)
    h = params["w"] * x
    debug.breakpoint(readrc=False, **console.streams)
    return h * h + 0 * random.normal(key) * len(label)


def with_rule(f):
    f = ft.custom_vjp(f)
    f.defvjp(lambda x: (f(x), None), lambda _, g: (g,))
    return f


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: f,
        ft.jit,
        ft.grad,
        lambda f: ft.jit(ft.grad(ft.checkpoint(f))),
        lambda f: ft.grad(lambda x: with_rule(f)(2 * x - x)),
    ],
)
def test_it_stops_once_with_the_values(transform):
    console = Console("p float(h), float(params['w']), label", "up", "p float(y)", "c")

    def model(y):
        return layer({"w": y + 1}, y, console)

    hook = sys.gettrace()
    transform(model)(jnp.float32(2))
    assert console.answers == ["(6.0, 3.0, 'hidden')", "2.0"] and sys.gettrace() is hook
    assert "layer()\n-> debug.breakpoint(" in console.output.getvalue()


def test_it_stops_at_each_call_step_and_element():
    console = Console(*["p int(x)", "c"] * 8)
    step = lambda c, x: (c + layer({"w": 1.0}, x, console), None)
    total = ft.jit(ft.vmap(lambda xs: lax.scan(step, 0.0, xs)[0]))
    xs = jnp.arange(4.0).reshape(2, 2)
    assert total(xs).tolist() == [1, 13] and total(xs + 4).tolist() == [41, 85]
    assert console.answers == list("02134657")


def test_a_branch_stops_only_when_it_is_taken_and_quit_raises():
    console = Console("up", "ll", "q")

    def stop(x):
        return debug.breakpoint(token=x, num_frames=1, **console.streams)

    function = ft.jit(lambda x: lax.cond(x < 0, stop, lambda x: x, x))
    assert function(1.0) == 1 and not console.answers
    with pytest.raises(bdb.BdbQuit):
        function(-1.0)
    assert "Oldest frame" in console.answers[0] and "def stop(x):" in console.answers[1]


@pytest.mark.parametrize("options", [{"backend": "web"}, {"num_frames": 0}])
def test_bad_options_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        debug.breakpoint(**options)
