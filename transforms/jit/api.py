"""jit: trace a function once for each signature, and run it as compiled code."""

import functools
import inspect
import operator
import types
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict, Unpack, overload

import numpy as np

from functrace.core import trees
from functrace.core.array import CONCRETE, Array, ConcreteArray, common_device, to_device
from functrace.core.axes import bindings, checked_axes
from functrace.core.constraints import constrained
from functrace.core.devices import Device, device_named, load
from functrace.core.eager import remember
from functrace.core.errors import entry_point, hide_our_frames, located
from functrace.core.float0 import flatten_values
from functrace.core.identities import identity_of, nuances_of_tree
from functrace.core.primitive import require_concrete, state
from functrace.core.refs import Ref, RefUses, read, with_ref_arguments
from functrace.core.settings import config
from functrace.core.tracing import Input, Tracer
from functrace.core.trees import Tree
from functrace.core.types import ArrayType
from functrace.primitives.calls import compiled_call
from functrace.transforms import staging
from functrace.transforms.abstract import leaf_type
from functrace.transforms.jit.compile import executable_for
from functrace.transforms.jit.dispatch import Ready, borrowed, dynamic, includes, leaf_arrays
from functrace.transforms.jit.recompile_warnings import Facts, History, is_internal, watch_constants
from functrace.transforms.jit.sharded import (
    ReadyOnMesh,
    mesh_executable,
    mesh_program,
    needs_mesh,
    sharding_of,
)
from functrace.transforms.jit.sharded_stages import LoweredOnMesh
from functrace.transforms.jit.shardings import Shardings, shardings_of
from functrace.transforms.jit.stages import Lowered, Traced, refuse_compiler_options
from functrace.transforms.jit.with_refs import CallWithRefs
from functrace.transforms.sharding.explicit_axes import input_shardings
from functrace.transforms.sharding.traced_variance import variance_of
from functrace.transforms.signatures import LikeFunction, P, R
from functrace.transforms.staging import Staged, argument_array, name_of
from functrace.transforms.wrappers import Transformed, Wrapper

_MAX_FUNCTIONS = 256
_MANY_TRACES = 64  # beyond these, a trace is not kept for a call that is ready, as it is large
_type_of = operator.attrgetter("type")
_all_caches: "weakref.WeakSet[Jitted]" = weakref.WeakSet()


def clear_caches() -> None:
    """Forget what every jitted function has traced and compiled. The disk cache stays."""
    for function in list(_all_caches):
        function.clear_cache()
    _shared.clear()
    load("functrace.kernels.runtime.families:forget_families")()


def _selected(fun: Any, numbers: Any, names: Any) -> frozenset[int | str]:
    """The chosen arguments, each by its position and by its name."""
    chosen: set[int | str] = set()
    for given, kind in (numbers, int), (names, str):
        listed = [given] if isinstance(given, (int, np.integer, str)) else list(given or ())
        if not all(isinstance(item, (int, np.integer) if kind is int else str) for item in listed):
            what = "argnums must be integers" if kind is int else "argnames must be strings"
            raise TypeError(located(f"jit's {what}, not {given!r}."))
        chosen.update(map(kind, listed))
    staging.require_arguments("jit", fun, chosen)
    # Given both, JAX infers neither. So a wrapper may then take other arguments than it shows.
    shown = numbers is None or names is None
    for position, name in enumerate(staging.positional_names(fun, follow_wrapped=shown)):
        if position in chosen or name in chosen:
            chosen |= {position, name}
    return frozenset(chosen)


class _Signature(NamedTuple):
    """A call's arguments, flattened, with None in the place of each static one."""

    leaves: list[Any]
    tree: Tree
    static: dict[Any, Any]
    static_key: Hashable

    @property
    def arguments(self) -> dict[Any, Any]:
        return staging.by_position(*self.tree.unflatten(self.leaves))


def _facts(names: list[str], signature: _Signature) -> Facts:
    """What a signature whose leaves are types says of each argument."""
    facts: Facts = {}
    for key, value in signature.arguments.items():
        name = staging.argument_name(names, key)
        types, tree = trees.flatten(value)
        facts[name] = tree, tree
        for path, type in zip(trees.leaf_paths(tree), types):
            facts[name + path] = type, type.as_seen
        if key in signature.static:
            facts[name] = identity_of(signature.static[key]), signature.static[key]
    return facts


class _Caches(NamedTuple):
    traces: dict[Hashable, Staged | CallWithRefs]
    ready: dict[Hashable, Ready]
    history: History


_shared: "weakref.WeakKeyDictionary[Any, dict[Hashable, _Caches]]" = weakref.WeakKeyDictionary()


def _caches_for(fun: Any, options: Hashable) -> _Caches:
    """`jit(f)(x)` in a loop must not trace at each iteration, so `f`'s caches outlive `jit(f)`.

    Other callables may compare equal and yet differ, or be changed between two calls of `jit`.
    """
    fresh = _Caches({}, {}, History(name_of(fun), watched=not is_internal(fun)))
    if type(fun) not in (types.FunctionType, Transformed):
        return fresh
    if len(_shared) >= _MAX_FUNCTIONS:  # a trace can refer to its function, and so keep it here
        _shared.clear()
    return _shared.setdefault(fun, {}).setdefault(options, fresh)


class _OwnSignature:
    """Lets `inspect.signature` work without following `__wrapped__`. The class keeps its own."""

    def __get__(self, jitted: Any, owner: Any = None) -> inspect.Signature | None:
        try:
            return None if jitted is None else inspect.signature(jitted.__wrapped__)
        except ValueError:  # a builtin that has none
            return None


class Jitted(Wrapper):
    """What `jit` returns."""

    __slots__ = ("_history", "_ready", "_traces")
    __signature__ = _OwnSignature()
    _shardings: Shardings | None = None  # older pickles lack it

    def __init__(
        self,
        fun: Any,
        static: frozenset[int | str],
        donated: frozenset[int | str],
        device: Device | None,
        shardings: Shardings | None = None,
    ) -> None:
        super().__init__(fun)
        self._fun, self._static, self._donated, self._device = fun, static, donated, device
        self._shardings = shardings
        self._find_caches()

    def _find_caches(self) -> None:
        options = self._static, self._donated, self._device, self._shardings
        self._traces, self._ready, self._history = _caches_for(self._fun, options)
        _all_caches.add(self)

    def __setstate__(self, state: Any) -> None:
        super().__setstate__(state)
        if self not in _all_caches:
            self._find_caches()

    def __repr__(self) -> str:
        return f"jit({name_of(self._fun)})"

    def _cache_size(self) -> int:
        """The number of signatures that are kept. Tests written for JAX ask for it by this name."""
        return max(len(self._traces), len(self._ready) * (len(self._traces) >= _MANY_TRACES))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # This is the hot path. It finds a repeat call with as few Python calls as it can.
        if state.trace is not None:
            return self._call_in_general(args, kwargs, None)
        parts, tree = [config.shared_key, config.thread_key], None
        arrays: Sequence[Any]
        try:
            arrays = dynamic(args, kwargs, self._static, parts) if kwargs or self._static else args
            for x in arrays:
                if type(x) not in CONCRETE:  # start again, with the leaves
                    arrays, tree = leaf_arrays(arrays)
                    parts.append(tree)
                    for leaf in arrays:
                        parts.append(leaf.placement)
                        parts.append(leaf.type)
                    break
                parts.append(x.placement)
                parts.append(x.type)
            key: Hashable = tuple(parts)
            ready = self._ready.get(key)
            if ready is None and tree is not None and (nuances := nuances_of_tree(tree)):
                ready = self._ready.get(key := (key, nuances))
        except (
            TypeError,
            OverflowError,
            AttributeError,
        ):  # the general path says which argument is at fault
            key = ready = None
        if ready is None:
            return self._call_in_general(args, kwargs, key)
        try:
            if ready.has_more:
                return ready.run(arrays)
            results = ready.execute(arrays)  # the rest of `run`, without the cost of a call
            return results[0] if ready.unflatten is None else ready.unflatten(results)
        except Exception as error:
            hide_our_frames(error)
            raise

    def _flatten(self, args: Sequence[Any], kwargs: dict[str, Any]) -> _Signature:
        given = staging.by_position(args, kwargs) if self._static else {}
        static = {k: v for k, v in given.items() if includes(self._static, k, len(args))}
        for key, value in static.items():
            try:
                hash(value)
            except TypeError:
                name = staging.argument_name(staging.positional_names(self._fun), key)
                problem = (
                    f"The static argument {name} is a {type(value).__name__}, which has no hash."
                )
                remedy = (
                    "Pass a tuple or a frozen dataclass, or leave an array out of static_argnums."
                )
                raise ValueError(located(problem, remedy)) from None
        if static:
            args = tuple(None if i in static else arg for i, arg in enumerate(args))
            kwargs = {name: None if name in static else arg for name, arg in kwargs.items()}
        leaves, tree = flatten_values((args, kwargs))
        static_key = (nuances_of_tree(tree), *((k, identity_of(v)) for k, v in static.items()))
        return _Signature(leaves, tree, static, static_key)

    def _describe(self, signature: _Signature, leaf: int) -> str:
        return staging.leaf_name(self._fun, signature.arguments, leaf)

    @entry_point
    def _call_in_general(self, args: Sequence[Any], kwargs: dict[str, Any], key: Hashable) -> Any:
        """Trace and compile as needed. With a `key`, leave what a repeat of the call will need."""
        if config.disable_jit:
            return self._fun(*args, **kwargs)
        signature, tracing = self._flatten(args, kwargs), state.trace is not None
        arrays = [
            borrowed(x)
            if type(x) is np.ndarray and not tracing
            else read(x)
            if type(x) is Ref
            else argument_array(x, functools.partial(self._describe, signature, position))
            for position, x in enumerate(signature.leaves)
        ]
        is_first, staged = not self._traces, self._trace(signature, list(map(_type_of, arrays)))
        if isinstance(staged, CallWithRefs):
            return staged(signature.leaves, arrays)
        if tracing or config.debug_floats:
            program, captures, tree = staged
            operands = [*captures, *arrays]
            if self._device and not tracing:
                operands = [to_device(require_concrete(x), self._device) for x in operands]
            try:
                results = compiled_call(*operands, body=program, name=name_of(self._fun))
            except FloatingPointError as error:
                staging.name_nan_arguments(error, self._fun, args, kwargs)
                raise
            return tree.unflatten(results)
        concrete = list(map(require_concrete, arrays))
        if is_first:
            watch_constants(name_of(self._fun), staged.program, __name__)
        ready = self._made_ready(staged, signature, concrete)
        if key and not any(isinstance(x, Tracer) for x in (*staged.captures, *arrays)):
            remember(self._ready, key, ready)
            if len(self._traces) > _MANY_TRACES:
                self._traces.popitem()
        return ready.run(concrete)

    def _trace(self, signature: _Signature, types: Sequence[ArrayType]) -> Staged | CallWithRefs:
        settings = config.shared_key, config.thread_key, bindings.mapped
        explicit = input_shardings(signature.leaves)
        variances = tuple(map(variance_of, signature.leaves)) if explicit or checked_axes() else ()
        refs = tuple(place for place, x in enumerate(signature.leaves) if type(x) is Ref)
        key: Any = (signature.tree, signature.static_key, *settings, explicit, variances, refs)
        key += tuple(types)
        if staged := self._traces.get(key):
            return staged

        def flat(*inputs: Array) -> Any:
            given = list(map(constrained, inputs, explicit)) if explicit else inputs
            args, kwargs = signature.tree.unflatten(given)
            static = signature.static
            args = [static.get(position, arg) for position, arg in enumerate(args)]
            kwargs = {name: static.get(name, arg) for name, arg in kwargs.items()}
            if self._shardings:
                return self._shardings.call(self._fun, args, kwargs, static)
            return self._fun(*args, **kwargs)

        describe = functools.partial(self._describe, signature)
        outline = signature._replace(leaves=list(types))  # it must not keep the arrays alive
        facts = functools.partial(_facts, staging.positional_names(self._fun), outline)
        with self._history.tracing((signature.tree, signature.static_key, *types), facts):
            inputs = [Input(type, variance=x) for type, x in zip(types, variances)] or types
            name, uses = f"jit of `{name_of(self._fun)}`", RefUses()
            function = with_ref_arguments(flat, refs) if refs else flat
            staged = staging.stage(function, inputs, name, describe, keep_shardings=True, refs=uses)
        if refs or uses.initial:
            donating = lambda run: Jitted(run, frozenset(), frozenset([0]), self._device)
            staged = CallWithRefs(staged, uses, bool(refs), donating)
        if not any(isinstance(x, Tracer) for x in staged.captures):
            remember(self._traces, key, staged)
        return staged

    def _donated_inputs(self, signature: _Signature, first: int) -> frozenset[int]:
        if not self._donated:
            return frozenset()
        numbered: Any = signature.tree.unflatten(range(first, first + len(signature.leaves)))
        args, kwargs = numbered
        given = staging.by_position(args, kwargs).items()
        return frozenset(
            trees.leaves([v for k, v in given if includes(self._donated, k, len(args))])
        )

    def _made_ready(self, staged: Staged, signature: _Signature, arrays: Sequence[Any]) -> Any:
        name, donated = name_of(self._fun), self._donated_inputs(signature, len(staged.captures))
        operands = [*map(require_concrete, staged.captures), *arrays]
        if needs_mesh(staged.program, () if self._device else operands):
            executable = mesh_executable(staged.program, name, operands, donated)
            return ReadyOnMesh(executable, operands[: len(staged.captures)], staged.tree)
        device = self._device or common_device(arrays, f"jit of `{name}`")
        return Ready(executable_for(staged.program, name, device, donated), staged, arrays)

    @entry_point
    def lower(self, *args: Any, **kwargs: Any) -> Lowered:
        """Trace for these arguments, which may be `ShapeDtypeStruct`s."""
        signature = self._flatten(args, kwargs)
        types = [
            leaf_type(x)
            if hasattr(x, "shape") and not isinstance(x, Array)
            else argument_array(x, functools.partial(self._describe, signature, position)).type
            for position, x in enumerate(signature.leaves)
        ]
        staged, outline = self._trace(signature, types), signature._replace(leaves=types)
        if isinstance(staged, CallWithRefs):
            raise NotImplementedError(located("A function that uses a Ref cannot be lowered."))
        arrays = [x for x in signature.leaves if isinstance(x, ConcreteArray)]
        args = tuple(x for position, x in enumerate(args) if position not in signature.static)
        kwargs = {name: x for name, x in kwargs.items() if name not in signature.static}
        given = tuple(map(sharding_of, [*staged.captures, *signature.leaves]))
        has_mesh = any(given) and not self._device or needs_mesh(staged.program, ())
        on_mesh = mesh_program(staged.program, name_of(self._fun), given) if has_mesh else None
        lowered = Lowered(
            name_of(self._fun),
            staged,
            flatten_values((args, kwargs))[1],
            lambda: staging.leaf_names(self._fun, outline.arguments),
            self._donated_inputs(signature, len(staged.captures)),
            on_mesh.device if on_mesh else self._device or common_device(arrays, "jit"),
        )
        return LoweredOnMesh.like(lowered, on_mesh) if on_mesh else lowered

    def trace(self, *args: Any, **kwargs: Any) -> Traced:
        """The same, for a caller that wants the program as a closed jaxpr."""
        return Traced(self.lower(*args, **kwargs))

    def dynamic_leaves(self, *args: Any, **kwargs: Any) -> list[Any]:
        """The leaves of the arguments that are not static."""
        return self._flatten(args, kwargs).leaves

    def eval_shape(self, *args: Any, **kwargs: Any) -> Any:
        """The shapes and types of the result."""
        return self.lower(*args, **kwargs).out_info

    def clear_cache(self) -> None:
        """Forget what this function has traced and compiled."""
        self._traces.clear()
        self._ready.clear()


class _Options(TypedDict, total=False):
    in_shardings: Any
    out_shardings: Any
    static_argnums: int | Sequence[int] | None
    static_argnames: str | Iterable[str] | None
    donate_argnums: int | Sequence[int] | None
    donate_argnames: str | Iterable[str] | None
    keep_unused: bool
    device: Device | None
    backend: str | None
    inline: bool
    compiler_options: dict[str, Any] | None


if TYPE_CHECKING:

    class _JittedLike(LikeFunction[P, R], Jitted): ...  # type: ignore[misc]


@overload
def jit(fun: Callable[P, R], /, **options: Unpack[_Options]) -> "_JittedLike[P, R]": ...
@overload
def jit(**options: Unpack[_Options]) -> "Callable[[Callable[P, R]], _JittedLike[P, R]]": ...
def jit(
    fun: Callable[..., Any] | None = None,
    /,
    *,
    in_shardings: Any = None,
    out_shardings: Any = None,
    static_argnums: int | Sequence[int] | None = None,
    static_argnames: str | Iterable[str] | None = None,
    donate_argnums: int | Sequence[int] | None = None,
    donate_argnames: str | Iterable[str] | None = None,
    keep_unused: bool = False,
    device: Device | None = None,
    backend: str | None = None,
    inline: bool = False,
    compiler_options: dict[str, Any] | None = None,
) -> Any:
    """Compile `fun` for each signature that it is called with. Also works as `@jit(options)`.

    A signature is the arguments' pytree structure, shapes and types, with the values of the static
    ones. The Python body runs only to trace a new signature, on arrays without values: so `print`
    runs only then, and `if` cannot test a traced array (use `lax.cond` or `numpy.where`).

    `static_argnums` and `static_argnames` pick arguments that stay Python values. These must be
    hashable, and each new one compiles again. `donate_argnums` and `donate_argnames` pick those
    whose memory may be reused for a result; they must not be used after the call. `device` or
    `backend` says where to run. The shardings are prefixes of the positional arguments that are not
    static, and of the result. `keep_unused` and `inline` change no result, and are accepted for
    JAX's sake.

    >>> head = ft.jit(lambda x, n: 2 * x[:n], static_argnames="n")
    >>> head(jnp.arange(5), n=3)
    Array([0, 2, 4], dtype=int32)
    """
    if device is not None and backend is not None:
        raise ValueError(located("jit takes a device or a backend, but not both."))
    refuse_compiler_options(compiler_options)
    device = device and device.local
    if shardings := shardings_of(in_shardings, out_shardings):
        device = device or shardings.device()

    def decorate(fun: Callable[..., Any]) -> Jitted:
        static = _selected(fun, static_argnums, static_argnames)
        donated = _selected(fun, donate_argnums, donate_argnames)
        if both := static & donated:
            raise ValueError(
                located(f"An argument cannot be both static and donated: {set(both)}.")
            )
        return Jitted(fun, static, donated, device_named(backend) if backend else device, shardings)

    return decorate if fun is None else decorate(fun)
