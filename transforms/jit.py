"""jit: trace a function once for each signature, and run it as compiled code."""

import functools
import types
from typing import Any

from functrace.core import trees
from functrace.core.settings import config
from functrace.transforms.compiled import compiled_call
from functrace.transforms.staging import (
    argument_arrays,
    by_position,
    leaf_name,
    name_of,
    positional_names,
    stage,
    wraps,
)


class Jitted:
    def __init__(
        self, fun: Any, static_argnums: Any = (), static_argnames: Any = (), **rest: Any
    ) -> None:
        wraps(fun)(self)
        listed = lambda x: [x] if isinstance(x, (int, str)) else list(x or ())
        self.fun, self.static = fun, {*listed(static_argnums), *listed(static_argnames)}
        for i, name in enumerate(positional_names(fun)):
            if i in self.static or name in self.static:
                self.static |= {i, name}

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if config.disable_jit:
            return self.fun(*args, **kwargs)
        given = by_position(args, kwargs)
        dynamic = {k: v for k, v in given.items() if k not in self.static}
        leaves, tree = trees.flatten(list(dynamic.values()))
        describe = functools.partial(leaf_name, self.fun, dynamic)
        arrays = argument_arrays(leaves, describe)

        def flat(*xs: Any) -> Any:
            values = given | dict(zip(dynamic, tree.unflatten(xs)))
            return self.fun(
                *(values[i] for i in range(len(args))), **{k: values[k] for k in kwargs}
            )

        name = name_of(self.fun)
        body, captures, out = stage(flat, [x.type for x in arrays], f"jit of `{name}`", describe)
        return out.unflatten(compiled_call(*captures, *arrays, body=body, name=name))


def jit(fun: Any = None, **options: Any) -> Any:
    return functools.partial(jit, **options) if fun is None else Jitted(fun, **options)
