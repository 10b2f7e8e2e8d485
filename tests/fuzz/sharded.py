"""The check of the partitioner: a listing with random shardings gives what it does without them."""

import functools
import math
import random

import numpy as np

import functrace as ft
from functrace.core.constraints import sharding_constraint
from functrace.core.meshes import Mesh
from functrace.core.partition_spec import PartitionSpec
from functrace.core.program import Program
from functrace.core.shardings import NamedSharding
from functrace.core.tracing import bind_equation, interpret, trace_closed
from functrace.transforms.sharding.partition import partition
from tests.fuzz.comparison import difference
from tests.fuzz.namespace import NAMES, PLAIN_NAMES, load
from tests.support.lockstep import run_in_lockstep

MESH_SHAPES = [(2,), (2,), (3,), (4,), (4,), (2, 2), (2, 2), (2, 3), (4, 2), (2, 1, 2), (2, 2, 2)]


def random_spec(chance, mesh, shape):
    entries, left = [[] for _ in shape], list(shape)
    for name, size in chance.sample(mesh.shape_tuple, len(mesh.axis_sizes)):
        dims = [dim for dim, length in enumerate(left) if length % size == 0]
        if dims and chance.random() < 0.8:
            entries[dim := chance.choice(dims)].append(name)
            left[dim] //= size
    return PartitionSpec(*entries)


def _with_constraints(program: Program, chance, mesh, rate):
    """Some results get a random sharding, within loops and branches too."""

    def constrained(x):
        if not x.ndim or chance.random() >= rate:
            return x
        spec = random_spec(chance, mesh, x.shape)
        if chance.random() < 0.3:
            spec = PartitionSpec(*(entry or PartitionSpec.UNCONSTRAINED for entry in spec))
        return sharding_constraint(x, sharding=NamedSharding(mesh, spec))

    def step(equation, operands):
        params = equation.map_bodies(lambda body: _with_constraints(body, chance, mesh, rate))
        return list(map(constrained, bind_equation(equation._replace(params=params), operands)))

    return trace_closed(lambda *inputs: interpret(program, inputs, step), program.input_types)


def _in_lockstep(program, mesh, arguments, inputs, outputs):
    partitioned = partition(program, mesh, inputs, outputs)
    for given, taken in zip(inputs + outputs, partitioned.inputs + partitioned.outputs):
        assert given is None or given == taken
    return run_in_lockstep(partitioned, mesh, arguments)


def _on_devices(program, mesh, arguments, inputs, outputs):
    on_mesh = lambda spec: None if spec is None else NamedSharding(mesh, spec)
    function = ft.jit(lambda *xs: interpret(program, xs), out_shardings=list(map(on_mesh, outputs)))
    pairs = zip(arguments, map(on_mesh, inputs))
    return function(*[ft.device_put(x, sharding) if sharding else x for x, sharding in pairs])


def check_sharded(listing, emitter, seed):
    """The emitter "mesh" compiles for CPU devices, and "sharded" checks the partitioner alone."""
    chance = random.Random(seed)
    sizes = chance.choice(MESH_SHAPES)
    names, count = tuple("abc"[: len(sizes)]), math.prod(sizes)

    def some(x, rate):
        return random_spec(chance, mesh, x.shape) if chance.random() < rate else None

    with ft.config.override("device", "cpu"), ft.config.override("num_cpu_devices", count):
        mesh = Mesh(np.reshape(ft.devices(), sizes), names)
        with ft.disable_jit():
            plain, arguments = load(listing, PLAIN_NAMES)
            expected = plain(*arguments)
        types = [x.type for x in arguments]
        program = trace_closed(load(listing, NAMES)[0], types)
        program = _with_constraints(program, chance, mesh, chance.choice([0, 0.03, 0.1, 0.3]))
        inputs, outputs = [some(x, 0.9) for x in types], [some(x, 0.3) for x in expected]
        run = _on_devices if emitter == "mesh" else _in_lockstep
        found = run(program, mesh, arguments, inputs, outputs)
        traced = functools.cache(lambda: trace_closed(plain, types))

        def primitive_by_primitive():
            reference = traced()
            with ft.disable_jit():
                return interpret(reference, arguments)

        problem = difference(found, expected, primitive_by_primitive)
    return problem and f"{problem}, on {mesh} with {inputs} and {outputs}"
