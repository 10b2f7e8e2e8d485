"""Functions that come with a rule for running on shards. Here the compiler finds its own."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

__all__ = ["custom_partitioning"]


class custom_partitioning:
    """`fun`, with a `def_partition` that is only a hint: what it registers is never called.

    `jit` partitions the operations of `fun` as it does any others, so the values are those of `fun`
    on whole arrays. A callback or a kernel of your own in it gets whole operands; to give it
    shards, use `shard_map`. The arguments at `static_argnums` reach `fun` as they are, as all do.
    """

    def __init__(self, fun: Callable[..., Any], static_argnums: Sequence[int] = ()) -> None:
        functools.update_wrapper(self, fun)
        self.fun, self.static_argnums = fun, static_argnums

    def def_partition(self, partition: Any, *callbacks: Any, **rules: Any) -> Any:
        """Accept a function's form for shards and its sharding rules. It returns `partition`."""
        return partition

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.fun(*args, **kwargs)
