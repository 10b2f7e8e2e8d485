"""Context managers that change a setting or the way of tracing. Each is also a decorator."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

from functrace.core.array import Array, ConcreteArray
from functrace.core.errors import Function, located, origin
from functrace.core.primitive import Primitive, state
from functrace.core.program import Atom
from functrace.core.settings import config
from functrace.core.tracing import Trace


class Context(Protocol):
    """A context manager that is also a decorator."""

    def __enter__(self) -> None: ...
    def __exit__(self, kind: Any, error: Any, traceback: Any, /) -> bool | None: ...
    def __call__(self, func: Function, /) -> Function: ...


def disable_jit(disable: bool = True) -> Context:
    """Run jitted functions and control flow as plain Python, one operation at a time.

    It is a context manager and a decorator. Within it, `print` and a debugger see values.
    """
    return config.override("disable_jit", disable)


def enable_x64(new_val: bool = True) -> Context:
    """Make the default types 64 bits wide.

    It is a context manager and a decorator, for this thread. `config.update("enable_x64", True)`
    sets it for the process.
    """
    return config.override("enable_x64", new_val)


def debug_nans(new_val: bool = True) -> Context:
    """Raise FloatingPointError at the operation that makes a NaN.

    It is a context manager and a decorator. The message names the line, and compiled functions stay
    compiled until one returns a NaN.
    """
    return config.override("debug_nans", new_val)


def debug_infs(new_val: bool = True) -> Context:
    """Raise FloatingPointError at the operation that makes an infinity."""
    return config.override("debug_infs", new_val)


def check_tracer_leaks(new_val: bool = True) -> Context:
    """Raise `errors.LeakedTracerError` as a transform ends, if its tracers are still held."""
    return config.override("check_tracer_leaks", new_val)


def checking_leaks() -> Context:
    """The same as `check_tracer_leaks(True)`."""
    return check_tracer_leaks()


def transfer_guard(new_val: str) -> Context:
    """Choose to "allow", "log" or "disallow" implicit transfers between the host and a device.

    "log_explicit" and "disallow_explicit" apply to `device_put` and `device_get` too.
    """
    return config.override("transfer_guard", new_val)


def transfer_guard_host_to_device(new_val: str) -> Context:
    """As `transfer_guard`, for host data that becomes an array, on the CPU too. Scalars pass."""
    return config.override("transfer_guard_host_to_device", new_val)


def transfer_guard_device_to_host(new_val: str) -> Context:
    """As `transfer_guard`, for reading an array that is on a GPU."""
    return config.override("transfer_guard_device_to_host", new_val)


def transfer_guard_device_to_device(new_val: str) -> Context:
    """As `transfer_guard`, for copies between GPUs. A process has only one, so it makes none."""
    return config.override("transfer_guard_device_to_device", new_val)


def log_compiles(new_val: bool = True) -> Context:
    """Log each compilation and its time. It is a context manager and a decorator."""
    return config.override("log_compiles", new_val)


def explain_cache_misses(new_val: bool = True) -> Context:
    """Log each time that `jit` traces a function, with what has changed since the last time."""
    return config.override("explain_cache_misses", new_val)


def no_tracing(new_val: bool = True) -> Context:
    """Raise RuntimeError where `jit` would trace, as it should not once a loop has warmed up."""
    return config.override("no_tracing", new_val)


def default_matmul_precision(new_val: Any) -> Context:
    """Choose "float32" or "tensorfloat32" for the float32 products that do not say."""
    return config.override("default_matmul_precision", new_val)


def default_prng_impl(new_val: str) -> Context:
    """Choose the generator, such as "rbg", for new keys and for all raw keys."""
    return config.override("default_prng_impl", new_val)


def threefry_partitionable(new_val: bool = True) -> Context:
    """With False, give the random streams that JAX had by default before its version 0.5."""
    return config.override("threefry_partitionable", new_val)


def enable_custom_prng(new_val: bool = True) -> Context:
    """Make `random.PRNGKey` give a typed key."""
    return config.override("enable_custom_prng", new_val)


def legacy_prng_key(new_val: str) -> Context:
    """Choose to "allow", "warn" of or raise an "error" at the use of a raw random key."""
    return config.override("legacy_prng_key", new_val)


def debug_key_reuse(new_val: bool = True) -> Context:
    """Warn of a random key that a traced function uses twice."""
    return config.override("warn_key_reuse", new_val)


def enable_checks(new_val: bool = True) -> Context:
    """Verify the programs and kernels that the compiler makes."""
    return config.override("check_programs", new_val)


def numpy_dtype_promotion(new_val: str) -> Context:
    """Choose "standard", or "strict" to refuse to mix arrays of different types.

    >>> with ft.numpy_dtype_promotion("strict"):  # Python scalars still adapt
    ...     print((jnp.ones(2, jnp.float16) * 2).dtype)
    float16
    """
    return config.override("numpy_dtype_promotion", new_val)


def numpy_rank_promotion(new_val: str) -> Context:
    """Choose to "allow", "warn" of or "raise" on broadcasting between different ranks."""
    return config.override("numpy_rank_promotion", new_val)


class _EvaluatingTrace(Trace):
    """Runs what has values at once, and leaves the rest to the trace around it."""

    def __init__(self, outer: Trace) -> None:
        super().__init__(outer.name)
        self.outer = outer

    def atom(self, x: Array) -> Atom:
        return self.outer.atom(x)

    def record(
        self, primitive: Primitive, operands: Sequence[Array], params: Mapping[str, Any]
    ) -> list[Array]:
        known = all(isinstance(x, ConcreteArray) for x in operands)
        # The outer trace must be current while it records, as its rewriting rules ask for it.
        current, state.trace = state.trace, None if known else self.outer
        try:
            return primitive.apply(operands, params)
        finally:
            state.trace = current


@contextlib.contextmanager
def ensure_compile_time_eval() -> Iterator[None]:
    """While tracing, compute at once whatever does not depend on a traced value."""
    outer = state.trace
    state.trace = outer and _EvaluatingTrace(outer)
    try:
        yield
    finally:
        state.trace = outer


class _Scope:
    """A context manager that is also a decorator."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __enter__(self) -> None:
        origin.scopes += (self.name,)

    def __exit__(self, *error: object) -> None:
        origin.scopes = origin.scopes[:-1]

    def __call__(self, fun: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(fun)
        def scoped(*args: Any, **kwargs: Any) -> Any:
            with self:
                return fun(*args, **kwargs)

        return scoped


def named_scope(name: str) -> _Scope:
    """A context manager and decorator that names the operations within it.

    `explain` adds up their time under that name, and a jaxpr shows it in `source_info.name_stack`.
    """
    if not isinstance(name, str):
        raise TypeError(located(f"named_scope needs a string, not {type(name).__name__}."))
    return _Scope(name)


def named_call(fun: Callable[..., Any], *, name: str | None = None) -> Callable[..., Any]:
    """`fun`, run within a `named_scope` that has `name`, or else the function's own."""
    return named_scope(name or getattr(fun, "__name__", "call"))(fun)
