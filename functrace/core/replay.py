"""Repeated eager calls of a library function, as a plain list of NumPy or CuPy calls.

On a small array, most of the time of such a call goes on reading arguments, promoting types and
checking shapes, and none of that depends on the values. So the second call with one signature is
also traced, and later ones run that program: the same calls on the same buffers, to the same bits.
"""

import functools
import inspect
import operator
import types
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from functrace.core import dtypes, trees
from functrace.core.array import CONCRETE, Array, ConcreteArray, common_device, to_device
from functrace.core.conversion import as_array, silently
from functrace.core.devices import Device
from functrace.core.eager import Function, remember, specialized
from functrace.core.errors import DeviceError, hide_our_frames, origin
from functrace.core.nans import as_one_operation
from functrace.core.primitive import EAGER_RULES, Primitive, state
from functrace.core.program import (
    Atom,
    Equation,
    Literal,
    Program,
    Var,
    last_uses,
    without_dead_code,
)
from functrace.core.settings import config
from functrace.core.tracing import Trace, bind_equation
from functrace.core.types import ArrayType

_MAX_CONSTANT = 4096  # elements; anything larger is computed at each call, and not kept
_MAX_SIGNATURES = 256  # for one function
_PLAIN = frozenset([int, bool, str, type(None)])
_SEEN_ONCE: Any = object()
_NEVER: Any = object()


class _Step(NamedTuple):
    function: Function
    pick: Callable[[list[Any]], Sequence[Any]]  # its operands, from all values
    finish: Function  # with `storage`, makes arrays of the right type from what it returns
    storage: Any
    target: int | slice
    dying: list[int]


def _picker(slots: Sequence[int]) -> Callable[[list[Any]], Sequence[Any]]:
    if len(slots) > 1:
        return operator.itemgetter(*slots)
    return operator.itemgetter(slice(slots[0], slots[0] + 1) if slots else slice(0))


def _can_replay(program: Program) -> bool:
    """Whether every equation is only a function of buffers."""
    return not any(e.primitive.runs_programs or e.has_effects for e in program.equations)


class Replay:
    """A program as calls of array functions. Its first inputs are the `constants`."""

    def __init__(
        self, program: Program, constants: Sequence[ConcreteArray], device: Device
    ) -> None:
        self._device, self._types = device, program.output_types
        inputs = program.inputs[len(constants) :]
        self._slots: dict[Hashable, int] = {var: slot for slot, var in enumerate(inputs)}
        self._initial: list[Any] = []  # the values after the inputs, before the first step
        known: dict[Atom, ConcreteArray] = dict(zip(program.inputs, constants))
        self._steps: list[_Step] = []
        for equation, dead in zip(program.equations, last_uses(program)):
            if not self._folded(equation, known, program.outputs):
                self._steps.append(self._step(equation, dead, known))
        self._outputs = [self._slot(atom, known) for atom in program.outputs]
        self._slots = {}

    def _folded(
        self, equation: Equation, known: dict[Atom, ConcreteArray], outputs: Sequence[Atom]
    ) -> bool:
        """Compute a small value now, if no input affects it. Results never share its memory."""
        operands = [x.array if isinstance(x, Literal) else known.get(x) for x in equation.operands]
        if any(x is None for x in operands) or any(
            var.type.size > _MAX_CONSTANT or var in outputs for var in equation.results
        ):
            return False
        placed = [to_device(x, self._device) for x in operands]  # type: ignore[arg-type]
        known.update(zip(equation.results, bind_equation(equation, placed)))
        return True

    def _slot(self, atom: Atom, known: Mapping[Atom, ConcreteArray]) -> int:
        if atom not in self._slots:
            value = atom.array if isinstance(atom, Literal) else known.get(atom)
            self._slots[atom] = len(self._slots)
            self._initial.append(None if value is None else to_device(value, self._device).buffer)
        return self._slots[atom]

    def _step(
        self, equation: Equation, dead: list[Var], known: Mapping[Atom, ConcreteArray]
    ) -> _Step:
        xp, operands = self._device.xp, equation.operands
        pick = _picker([self._slot(x, known) for x in operands])
        targets = [self._slot(var, known) for var in equation.results]
        dying = [self._slots[var] for var in dead if var not in known]
        impl = self._device.eager_impl(equation.primitive)
        function = specialized(impl, xp, [x.type for x in operands], equation.params)
        function = self._device.retry_on_oom(function)
        storage = [dtypes.storage(var.type.dtype) for var in equation.results]
        if not equation.primitive.multiple_results:
            return _Step(function, pick, xp.asarray, storage[0], targets[0], dying)
        each = functools.partial(map, xp.asarray)
        return _Step(function, pick, each, storage, slice(targets[0], targets[-1] + 1), dying)

    def _compute(self, values: list[Any]) -> None:
        for function, pick, finish, storage, target, dying in self._steps:
            values[target] = finish(function(*pick(values)), storage)
            for slot in dying:
                values[slot] = None

    def run(self, buffers: list[Any]) -> list[Array]:
        """The outputs, from the buffers of the other inputs, which are on the device."""
        buffers += self._initial
        silently().run(self._compute, buffers)
        if len(self._outputs) == 1:
            return [ConcreteArray(buffers[self._outputs[0]], self._types[0], self._device)]
        outputs = zip(self._outputs, self._types)
        return [ConcreteArray(buffers[slot], type, self._device) for slot, type in outputs]


class _Inliner(Trace):
    """Records a call that only matters to transforms, such as a custom rule's, as its body."""

    def record(
        self, primitive: Primitive, operands: Sequence[Array], params: Mapping[str, Any]
    ) -> list[Array]:
        if primitive.impl is primitive.decompose and primitive not in EAGER_RULES:
            return primitive.impl(*operands, **params)
        return super().record(primitive, operands, params)


def _recorded(function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A `Replay` of this call, and the way to rebuild its result; or else `_NEVER`."""
    given = [as_array(x) if type(x) is np.ndarray else x for x in (*args, *kwargs.values())]
    arrays: list[Any] = [x for x in given if type(x) in CONCRETE]
    found: list[trees.Tree] = []

    def flat(*tracers: Array) -> list[Any]:
        remaining = iter(tracers)
        values = [next(remaining) if type(x) in CONCRETE else x for x in given]
        result = function(*values[: len(args)], **dict(zip(kwargs, values[len(args) :])))
        leaves, tree = trees.flatten(result)
        found.append(tree)
        return leaves if all(isinstance(leaf, Array) for leaf in leaves) else []

    device = common_device(arrays, function.__name__)
    program, constants = _Inliner().run(flat, [x.type for x in arrays])
    program = without_dead_code(program)
    # A result that no argument affects goes to the default device, and one that is an argument
    # needs no work.
    affected: set[Atom] = set(program.inputs[len(constants) :])
    for equation in program.equations:
        if not affected.isdisjoint(equation.operands):
            affected.update(equation.results)
    is_computed = program.outputs and (affected - set(program.inputs)).issuperset(program.outputs)
    if not is_computed or not _can_replay(program) or any(x.device is not device for x in arrays):
        return _NEVER
    values = (x for e in program.equations for x in (*e.operands, *e.results))
    if not device.has_buffers_for(x.type for x in values):
        return _NEVER
    if any(x.size > _MAX_CONSTANT for x in constants):
        return _NEVER
    with config.override("device", device.name):
        replay = Replay(program, constants, device)  # type: ignore[arg-type]
    return device.entered(replay.run), None if found[0].is_leaf() else found[0].unflatten


def _call_and_record(
    function: Function, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Any, Any]:
    """The result of the call, and what `_recorded` makes of it.

    A message is a warning, which each call must give, or the error that says that the function
    needs its arguments' values, though it may go on to do without them.
    """
    messages = origin.messages
    result, recording = function(*args, **kwargs), _NEVER
    if origin.messages == messages and not config.debug_floats and not config.guards_uploads:
        try:
            recording = _recorded(function, args, kwargs)
        except (TypeError, ValueError, DeviceError):
            # The function, or NumPy within it, needs values; or its arrays are on two devices.
            return result, _NEVER
    return result, recording if origin.messages == messages else _NEVER


def _static_key(value: Any) -> tuple[Any, ...] | None:
    """A key for an argument that is not an array, if nothing in it can change; else None."""
    kind = type(value)
    if kind is float:
        return kind, value or repr(value)  # the two zeros are equal
    if kind is tuple:
        return value if all([type(item) is int for item in value]) else None
    return (kind, value) if isinstance(value, (np.dtype, type)) else None


def _is_data(x: np.ndarray) -> bool:
    """Whether functions take this NumPy array as they would one of ours, and it is quick to copy.

    They may read an index, a shape or a scalar, and may round a wider type just once.
    """
    return x.dtype is dtypes.default_float() and x.ndim > 0 and x.size <= _MAX_CONSTANT


def replayed(function: Function) -> Function:
    """`function`, made quicker to repeat. It must be pure, and be the same when traced as not."""
    recordings: dict[Hashable, Any] = {}

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            if state.trace is not None:
                return function(*args, **kwargs)
            if config.debug_nans or config.debug_infs:
                return as_one_operation(function, args, kwargs)
            parts, buffers = [config.shared_key, config.thread_key], []
            if kwargs:
                parts += kwargs
            for x in (*args, *kwargs.values()) if kwargs else args:
                kind: Any = type(x)
                if kind in CONCRETE and not x.is_deleted():
                    buffers.append(x.buffer)
                    kind, x = x.placement, x.type
                elif kind is np.ndarray and _is_data(x):
                    buffers.append(np.array(x, order="C"))  # a result may be a view of it
                    x = ArrayType(x.shape, x.dtype)
                elif kind not in _PLAIN and (x := _static_key(x)) is None:
                    return function(*args, **kwargs)
                parts.append(kind)
                parts.append(x)
            recording = recordings.get(key := tuple(parts))
            if type(recording) is tuple:
                run, unflatten = recording
                return run(buffers)[0] if unflatten is None else unflatten(run(buffers))
            if recording is _SEEN_ONCE:
                result, recordings[key] = _call_and_record(function, args, kwargs)
                return result
            if recording is None and buffers:
                remember(recordings, key, _SEEN_ONCE, _MAX_SIGNATURES)
            return function(*args, **kwargs)
        except Exception as error:
            hide_our_frames(error)
            raise

    return call


def replay_public_functions(namespace: dict[str, Any], but: Iterable[str] = ()) -> None:
    """Make the functions in a module's `__all__` `replayed`.

    Those that take a `device` stay as they are, since a trace does not record placement.
    """
    wrappers: dict[Function, Function] = {}
    for name in sorted(set(namespace["__all__"]).difference(but)):
        function: Any = namespace.get(name)
        ours = type(function) is types.FunctionType and function.__module__.startswith("functrace")
        if ours and "device" not in inspect.unwrap(function).__code__.co_varnames:
            if function not in wrappers:
                wrappers[function] = wrapper = replayed(function)
                wrapper.__module__ = namespace["__name__"]  # so that pickle finds it
                wrapper.__qualname__ = name
            namespace[name] = wrappers[function]
