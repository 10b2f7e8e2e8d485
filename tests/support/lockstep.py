"""Running a per-device program for every device of a mesh, eagerly and without any transport.

Each device is a generator that stops at its collectives, which NumPy then carries out. So nothing
is compiled, a mesh may have any size, and devices that fall out of step are an error, not a hang.
"""

import collections
import itertools

import numpy as np

import functrace as ft
from functrace.core.array import ConcreteArray
from functrace.core.constraints import sharding_constraint
from functrace.core.conversion import scalar
from functrace.core.meshes import AbstractMesh, as_names
from functrace.core.program import Var
from functrace.core.tracing import interpret, trace_closed
from functrace.primitives.collectives import device_index, over_devices
from functrace.primitives.control import cond, loop_operands, scan, select_active, while_
from functrace.primitives.movement import reshaped, slice_axis, stacked
from functrace.transforms.sharding.partition import partition


def _number(mesh, place, names):
    sizes = [mesh.shape[name] for name in names]
    return int(np.ravel_multi_index([place[name] for name in names], sizes)) if names else 0


def _scan(run, operands, body, fixed, carries, length, reverse):
    constants, state, sequences = loop_operands(operands, fixed, carries)
    emitted = {}
    for step in range(length)[:: -1 if reverse else 1]:
        slices = [reshaped(slice_axis(x, 0, step, step + 1), x.shape[1:]) for x in sequences]
        results = yield from run(body, constants + state + slices)
        state, emitted[step] = results[:carries], results[carries:]
    return state + [stacked(items) for items in zip(*map(emitted.get, range(length)))]


def _while(run, operands, test, body, fixed):
    constants, state, _ = loop_operands(operands, fixed)
    while np.any(active := (yield from run(test, constants + state))[0]):
        state = select_active(active, (yield from run(body, constants + state)), state)
    return state


def _device(mesh, place):
    def run(program, arguments):
        assert [x.shape for x in arguments] == [x.shape for x in program.input_types]
        values = dict(zip(program.inputs, arguments))
        read = lambda atoms: [values[x] if type(x) is Var else x.array for x in atoms]
        for equation in program.equations:
            primitive, params = equation.primitive, equation.params
            operands = read(equation.operands)
            if primitive is over_devices:
                results = yield equation, operands
            elif primitive is device_index:
                results = [scalar(_number(mesh, place, as_names(params["axis"].name)), np.int32)]
            elif primitive is cond:
                results = yield from run(params["branches"][int(operands[0])], operands[1:])
            elif primitive in (scan, while_):
                results = yield from (_scan if primitive is scan else _while)(
                    run, operands, **params
                )
            else:
                results = primitive.apply(operands, params)
            values.update(zip(equation.results, results, strict=True))
        return read(program.outputs)

    return run


def _received(pattern, place, stack, member):
    if pattern.op == "permute":
        sources = [source for source, to in pattern.pairs if to == member]
        return stack[sources[0]] if sources else np.zeros_like(stack[0])
    if pattern.op in ("scatter", "swap"):
        stack = np.take(stack, member, place + 1)
    if pattern.op in ("gather", "swap"):
        return np.moveaxis(stack, 0, place)
    combine = {"max": np.maximum, "min": np.minimum}.get(pattern.op, np.add)
    total, *others = stack
    for part in others:
        total = combine(total, part)
    return total


def _exchanged(mesh, places, requests):
    equation = requests[0][0]
    assert all(other is equation for other, _ in requests), "the devices are out of step"
    names, pattern = as_names(equation.params["axis"].name), equation.params["pattern"]
    assert not pattern.groups
    for own in places:
        group = [k for k, x in enumerate(places) if x == own | {n: x[n] for n in names}]
        group.sort(key=lambda k: _number(mesh, places[k], names))
        stacks = [np.stack([x.buffer for x in xs]) for xs in zip(*(requests[k][1] for k in group))]
        member = _number(mesh, own, names)
        found = (_received(pattern, equation.params["place"], x, member) for x in stacks)
        yield [ConcreteArray(np.asarray(x), y.type) for x, y in zip(found, equation.results)]


def _block(mesh, place, spec, local_shape):
    starts = (
        _number(mesh, place, names) * n for names, n in zip(spec.names_by_axis(), local_shape)
    )
    return (*(slice(start, start + n) for start, n in zip(starts, local_shape)), ...)


def _assembled(mesh, places, spec, shards):
    counts = [int(np.prod([mesh.shape[x] for x in names])) for names in spec.names_by_axis()]
    local = shards[0].shape
    whole = np.empty(
        [*np.multiply(counts, local[: len(counts)]).astype(int), *local[len(counts) :]],
        shards[0].buffer.dtype,
    )
    for place, shard in zip(places, shards):
        whole[_block(mesh, place, spec, local)] = shard.buffer
    for place, shard in zip(places, shards):
        same = (
            np.asarray(whole[_block(mesh, place, spec, local)]).tobytes() == shard.buffer.tobytes()
        )
        assert same, "devices that should hold the same elements differ"
    return ConcreteArray(whole, shards[0].type.with_shape(whole.shape))


@np.errstate(all="ignore")
def run_in_lockstep(partitioned, mesh, arguments):
    """The whole results, from whole arguments on the host."""
    program, ranges = partitioned.program, map(range, mesh.axis_sizes)
    program.check()
    places = [dict(zip(mesh.axis_names, place)) for place in itertools.product(*ranges)]

    def shards(place):
        for x, spec, type in zip(arguments, partitioned.inputs, program.input_types, strict=True):
            yield ConcreteArray(x.buffer[_block(mesh, place, spec, type.shape)], type)

    devices = [_device(mesh, place)(program, list(shards(place))) for place in places]
    answers = [None] * len(devices)
    with ft.config.override("device", "cpu"), ft.disable_jit():
        while True:
            requests, results = [], []
            for device, answer in zip(devices, answers):
                try:
                    requests.append(device.send(answer))
                except StopIteration as end:
                    results.append(end.value)
            if results:
                assert not requests, "some devices ended while others wait for them"
                pairs = zip(partitioned.outputs, zip(*results), strict=True)
                return [_assembled(mesh, places, *pair) for pair in pairs]
            answers = list(_exchanged(mesh, places, requests))


def checked(function, sizes, *given, outputs=None, tolerance=1e-5):
    """Partition `function` for a mesh with the axes x, y and z, and compare it with itself.

    Each of `given` is an argument, or the shape of a random one, with its spec.
    """
    mesh, random = AbstractMesh(sizes, tuple("xyz"[: len(sizes)])), np.random.default_rng(0)
    with ft.config.override("device", "cpu"), ft.sharding.use_abstract_mesh(mesh):
        drawn = (random.standard_normal(x, np.float32) if type(x) is tuple else x for x, _ in given)
        arguments = list(map(ft.numpy.asarray, drawn))
        flat = lambda *inputs: ft.tree.leaves(function(*inputs))
        program = trace_closed(flat, [x.type for x in arguments])
        partitioned = partition(program, mesh, [spec for _, spec in given], outputs)
        with ft.disable_jit():
            expected = interpret(_unconstrained(program), arguments)
    for x, y in zip(run_in_lockstep(partitioned, mesh, arguments), expected, strict=True):
        assert x.type.matches(y.type)
        scale = float(np.max(np.abs(np.asarray(y, np.float64)), initial=0)) if tolerance else 0
        np.testing.assert_allclose(x, y, rtol=0, atol=tolerance * scale)
    return partitioned


def _unconstrained(program):
    def step(equation, operands):
        if equation.primitive is sharding_constraint:
            return operands
        return equation.primitive.apply(operands, equation.map_bodies(_unconstrained))

    return trace_closed(lambda *inputs: interpret(program, inputs, step), program.input_types)


def sent(partitioned):
    """The bytes that a device sends, by the kind of collective."""
    totals = collections.Counter()
    for x in partitioned.transfers:
        totals[x.kind] += x.bytes * x.times
    return dict(totals)


def messages(partitioned):
    return sum({x.number: x.times for x in partitioned.transfers}.values())
