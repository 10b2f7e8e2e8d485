"""Runs the GPU IR in NumPy, with an array element for each thread; and a device that does so.

Threads that move in step would hide a missing barrier. So shared memory notes who touched what
since the last one, and a race fails, as does an access out of bounds. For races in global memory,
blocks and their subgroups can take turns.
"""

import contextlib
import copy
import dataclasses
import functools
import random
from unittest import mock

import numpy as np
import scipy.special

from functrace.core import dtypes
from functrace.core.devices import CPU, Device
from functrace.core.settings import DEVICES, config
from functrace.kernels.allocator import Pool, bytes_at
from functrace.kernels.backend import Backend
from functrace.kernels.backends.cuda import backend as cuda
from functrace.kernels.backends.gpu import ir, persistent
from functrace.kernels.backends.gpu.builder import ANY_SIZE
from functrace.kernels.backends.gpu.generic import for_any_size, padded_code
from functrace.kernels.backends.gpu.generic_loops import with_generic_loops
from functrace.kernels.backends.gpu.ir import Barrier, Space
from functrace.kernels.backends.gpu.limits import Limits
from functrace.kernels.backends.gpu.lower import lower
from functrace.kernels.backends.gpu.matmul_loops import matmul_launches
from functrace.kernels.backends.gpu.search import Search, best_schedule
from functrace.kernels.ir import plan as plans
from functrace.kernels.ir.scalar import Call, Const, Node, Op
from functrace.kernels.runtime.host_calls import run_host_call

_truncated = lambda a, b: (a - np.fmod(a, b)) // b
UFUNCS = {
    **{Op.ADD: np.add, Op.SUB: np.subtract, Op.MUL: np.multiply, Op.NEG: np.negative},
    **{Op.DIV: np.divide, Op.SQRT: np.sqrt, Op.ABS: np.abs, Op.FLOOR: np.floor, Op.CEIL: np.ceil},
    **{Op.ROUND: np.rint, Op.QUOT: _truncated, Op.REM: np.fmod, Op.MIN: np.minimum},
    **{Op.MAX: np.maximum, Op.AND: np.bitwise_and, Op.OR: np.bitwise_or, Op.XOR: np.bitwise_xor},
    **{Op.NOT: np.invert, Op.SHL: np.left_shift, Op.SHR: np.right_shift, Op.EQ: np.equal},
    **{Op.NE: np.not_equal, Op.LT: np.less, Op.LE: np.less_equal, Op.SELECT: np.where},
    Op.FMA: lambda a, b, c: a.astype(np.longdouble) * b + c,
}
FUNCTIONS = {"lgamma": scipy.special.gammaln, "tgamma": scipy.special.gamma, "fmod": np.fmod}
FUNCTIONS |= {"erf": scipy.special.erf, "erfc": scipy.special.erfc, "nextafter": np.nextafter}
FUNCTIONS["rsqrt"] = lambda x: 1 / np.sqrt(x)


class Interpreter:
    """Runs a range of a kernel's blocks. `run` is a generator, which yields the barriers that
    reach beyond a subgroup."""

    def __init__(self, kernel, slots, limits, blocks):
        self.slots, self.limits, self.size = slots, limits, kernel.thread.extent
        self.everyone = np.arange(len(blocks) * self.size)
        self.block, thread = np.divmod(self.everyone, self.size)
        self.values = {kernel.block: self.block + blocks.start, kernel.thread: thread}
        self.memories, self.touched = {}, {}
        self.mine = np.ones(len(self.everyone), bool)  # the threads that it runs
        for memory in kernel.memories:
            owners = len(blocks) if memory.space == Space.SHARED else len(self.everyone)
            self.memories[memory] = np.ones(owners * memory.size, memory.dtype)

    def value(self, node):
        if isinstance(node, Const):
            return np.full(len(self.everyone), np.array(node.value).astype(node.dtype))
        return self.values[node]

    def places(self, memory, index, width, active, writes):
        """The array, and the active threads' first places in it."""
        index = index[active]
        size = len(self.slots[memory.number]) if memory.size == ANY_SIZE else memory.size
        end = size if writes else -(-size // width) * width
        assert (index >= 0).all() and (index + width <= end).all(), "out of bounds"
        assert not (index % width).any(), "misaligned"
        if memory.space == Space.GLOBAL:
            return self.slots[memory.number], index
        owners = self.block if memory.space == Space.SHARED else self.everyone
        return self.memories[memory], owners[active] * memory.size + index

    def check_race(self, memory, places, active, kind):
        if memory.space == Space.SHARED:
            last = self.touched.setdefault(memory, {})
            for other, who in last.items():
                if other != kind or kind == "write":
                    assert ((who[places] < 0) | (who[places] == self.everyone[active])).all(), (
                        "race"
                    )
            who = last.setdefault(kind, np.full(len(self.memories[memory]), -1))
            who[places] = self.everyone[active]

    def check_together(self, active, count):
        some, every = active.reshape(-1, count).any(1), (active == self.mine).reshape(-1, count)
        assert every[some].all(), "threads diverge where they must meet"

    def compute(self, node, active):
        operands = list(map(self.value, node.operands))
        if isinstance(node, ir.Element):
            return operands[0][node.position]
        if isinstance(node, ir.Read):
            active = active & operands[1] if operands[1:] else active
            array, places = self.places(node.memory, operands[0], node.width, active, False)
            self.check_race(node.memory, places, active, "read")
            vector = np.zeros((node.width, len(active)), node.dtype)
            for k in range(node.width):
                vector[k, active] = array[np.minimum(places + k, len(array) - 1)]
            return vector if node.width > 1 else vector[0]
        if isinstance(node, ir.Quotients):
            return np.divide(*np.split(np.array(operands), 3)[:2])
        if isinstance(node, ir.Shuffle):
            assert node.distance < self.limits.subgroup
            self.check_together(active, self.limits.subgroup)
            return operands[0][self.everyone ^ node.distance]
        if node.op == Op.BITCAST:
            return operands[0].view(node.dtype)
        if isinstance(node, Call):
            function = FUNCTIONS.get(node.name) or getattr(np, node.name)
            operands = operands if node.name == "nextafter" else map(np.float64, operands)
            return function(*operands).astype(node.dtype)
        result = operands[0] if node.op == Op.CONVERT else UFUNCS[node.op](*operands)
        return result.astype(node.dtype, copy=False)

    def write(self, s, active):
        active = active & self.value(s.mask) if s.mask else active
        array, places = self.places(s.memory, self.value(s.index), len(s.values), active, True)
        self.check_race(s.memory, places, active, "atomic" if s.combine else "write")
        for k, value in enumerate(s.values):
            if s.combine:
                UFUNCS[s.combine].at(array, places + k, self.value(value)[active])
            else:
                array[places + k] = self.value(value)[active]

    def loop(self, s, active):
        states, number = [self.value(carry.initial) for carry in s.carries], 0
        while (active := active & (number < self.value(s.count) if s.count else states[0])).any():
            self.values[s.variable] = np.full(len(active), number)
            self.values.update(zip((carry.state for carry in s.carries), states))
            following = yield from self.run(s.body, active, [carry.next for carry in s.carries])
            states = [np.where(active, x, old) for x, old in zip(following, states)]
            number += 1
        self.values.update(zip((carry.result for carry in s.carries), states))

    def run(self, statements, active, wanted=()):
        outer = dict(self.values)
        for s in statements:
            if isinstance(s, Node):
                value = self.values[s] = self.compute(s, active)
                if s.dtype == dtypes.int64 and value.ndim == 1 and s.high < 2**31:
                    assert ((value >= s.low) & (value <= s.high))[active].all(), "out of its range"
            elif isinstance(s, ir.Write):
                self.write(s, active)
            elif isinstance(s, ir.For):
                yield from self.loop(s, active)
            elif isinstance(s, ir.If):
                if (inside := active & self.value(s.condition)).any():
                    yield from self.run(s.body, inside)
            else:
                spans = {Barrier.SUBGROUP: self.limits.subgroup, Barrier.BLOCK: self.size}
                self.check_together(active, spans.get(s, len(active)))
                if s != Barrier.SUBGROUP:
                    yield s
        results, self.values = list(map(self.value, wanted)), outer
        return results

    def in_turns(self, statements, rng):
        """Yields at grid barriers. With `rng`, some subgroups reach each barrier before the rest
        have left the one before."""
        subgroups = range(self.size // self.limits.subgroup)
        early = rng.sample(subgroups, len(subgroups) // 2) if rng else []
        is_early = np.isin(self.everyone % self.size // self.limits.subgroup, early)
        runs = []
        for mine in filter(np.any, [is_early, ~is_early]):
            part = copy.copy(self)
            part.mine, part.values = mine, dict(self.values)
            runs.append(part.run(statements, mine))
        while (met := {next(x, None) for x in shuffled(runs, rng)}) != {None}:
            assert len(met) == 1, "threads diverge where they must meet"
            self.touched.clear()
            if Barrier.GRID in met:
                yield True


def shuffled(items, rng):
    return rng.sample(items, len(items)) if rng else items


def interpret(kernel, slots, limits, rng=None, blocks_apart=False):
    """Run a `GpuKernel` on a flat array for each slot. With `blocks_apart`, they run one at a time,
    in a random order, each as far as it may: which shows where a barrier of the grid is missing."""
    everything = range(kernel.block.extent)
    parts = [everything[k : k + 1] for k in everything] if blocks_apart else [everything]
    runs = [Interpreter(kernel, slots, limits, x).in_turns(kernel.body, rng) for x in parts]
    with np.errstate(all="ignore"):
        while any(waiting := [next(x, False) for x in shuffled(runs, rng)]):
            assert all(waiting), "some blocks never reach a barrier of the grid"


def random_schedule(kernel, limits, rng):
    """The end of a random walk among the schedules that the search could reach."""
    search = Search(kernel, limits)
    depth = rng.choice(list(search.spaces))
    space = search.spaces[depth]
    candidate = rng.choice([x for x in map(search.candidate, space.starts()) if x])
    for _ in range(rng.randrange(24)):
        change = rng.choice([c for changes in space.changes(candidate.choices) for c in changes])
        other = search.candidate(candidate.choices._replace(**change))
        candidate = other if other and other.estimate.excess <= 1 else candidate
    return candidate.schedule


class SimulatedGpu(Device):
    """Compiles as for CUDA, less its libraries. With an `rng`, its schedules are random."""

    name = platform = "simulated"
    backend = f"{__name__}:simulated_backend"
    limits, rng, loops = Limits(), None, None  # the last lists its persistent kernels

    def allocate(self, size):
        return CPU.allocate(size)

    def upload(self, handle, values):
        CPU.upload(handle, values)

    def download(self, handle, type):
        return CPU.download(handle, type)


SIMULATED = SimulatedGpu()
SMALL_GPUS = [
    Limits(processors=4),
    Limits(processors=1),
    Limits(processors=2, subgroup=8, max_block=256, has_vector_atomics=False, has_exact_fma=False),
    Limits(processors=2, subgroup=1, max_block=256, vector_bytes=4),
]


def _always_persistent(rng):
    if not rng or rng.random() < 0.3:
        return {"_MAX_TRIALS": persistent._MAX_TRIALS}
    barriers = dict(zip(persistent._BARRIERS, [0, 0, rng.choice([0, 1e-6, 1e-3])]))
    return {"_MIN_SAVING": 0, "_MAX_SECONDS": 1, "_MAX_SHARE": 1e9, "_BARRIERS": barriers}


@contextlib.contextmanager
def simulating(rng=None):
    """Offer the device "simulated": an H100; or with `rng`, one of random limits and schedules."""
    with (
        mock.patch.dict(DEVICES, simulated=f"{__name__}:SIMULATED"),
        mock.patch.multiple(
            SIMULATED, limits=rng.choice(SMALL_GPUS) if rng else Limits(), rng=rng, loops=[]
        ),
        mock.patch.multiple(persistent, **_always_persistent(rng)),
    ):
        yield


class SimulatedCode:
    source = ""

    def __init__(self, plan, variants=None):
        self.limits, self.kernels, self.rng = (
            SIMULATED.limits,
            {},
            SIMULATED.rng or random.Random(0),
        )
        if variants:
            plan = with_generic_loops(plan, self.with_persistent_loops, variants.derived)
        else:
            plan = self.with_persistent_loops(plan)
        self.plan = plan
        for step in plan.launches:
            kernel, rng = step.kernel, SIMULATED.rng
            if rng and not config.deterministic:
                schedule = random_schedule(kernel, self.limits, rng)
            else:
                schedule = best_schedule(kernel, self.limits, config.deterministic)
            overwrites = len(set(step.buffers)) < len(step.buffers)
            self.kernels[id(step)] = lower(kernel, schedule, self.limits, overwrites)

    def with_persistent_loops(self, plan):
        steps = persistent.with_persistent_loops(
            plan, self.limits, config.deterministic, self.one_launch
        )
        return dataclasses.replace(plan, steps=steps)

    def one_launch(self, step, loop):
        SIMULATED.loops.append(loop)
        kernel, slots = persistent.lower_persistent(loop)
        buffers = list(dict.fromkeys(slots))
        own = [k for k, x in enumerate(buffers) if x in loop.temporaries]
        return plans.LibraryCall((kernel, list(map(buffers.index, slots)), own), (), buffers, None)

    def run(self, handles):
        scratch, _owner = CPU.allocate(self.plan.scratch_size)
        self.steps(
            self.plan.steps, lambda b: scratch + b.offset if b.entry is None else handles[b.entry]
        )

    def steps(self, steps, address):
        view = lambda buffer, dtype: bytes_at(CPU, address(buffer), buffer.size).view(dtype)

        def arrays(kernel, buffers, own=()):
            types = (slot.dtype for slot in kernel.slots)
            return [own[x].view(t) if x in own else view(x, t) for x, t in zip(buffers, types)]

        for step in steps:
            if isinstance(step, plans.Launch):
                slots = arrays(step.kernel, step.buffers)
                interpret(self.kernels[id(step)], slots, self.limits, SIMULATED.rng)
            elif isinstance(step, plans.LibraryCall):
                kernel, *places = step.kernel
                buffers, temporaries = ([step.buffers[k] for k in some] for some in places)
                own = {x: np.ones(x.size, np.uint8) for x in temporaries}
                interpret(kernel, arrays(kernel, buffers, own), self.limits, self.rng, True)
            elif isinstance(step, plans.Matmul):
                between = {}
                for kernel, buffers, _ in matmul_launches(step, self.limits.processors):
                    between |= {
                        x: np.ones(x.size, np.uint8) for x in {*buffers} - {*step.buffers, *between}
                    }
                    lowered = lower(kernel, best_schedule(kernel, self.limits), self.limits, False)
                    interpret(lowered, arrays(kernel, buffers, between), self.limits)
            elif isinstance(step, plans.Repeat):
                for number in range(step.count):
                    view(step.counter, np.int64)[0] = number
                    self.steps(step.body, address)
            elif isinstance(step, plans.While):
                while view(step.flag, bool)[0]:
                    self.steps(step.body, address)
            elif isinstance(step, plans.Branch):
                self.steps(step.cases[view(step.index, np.int32)[0]], address)
            else:
                run_host_call(step, list(map(address, step.buffers)), CPU)


@functools.cache
def simulated_backend(device):
    target = dataclasses.replace(
        cuda.target(),
        custom_lowerings={},
        is_asynchronous=False,
    )
    pool = Pool(device.allocate, 1 << 20)
    generic = lambda plan, variants: padded_code(
        device, functools.partial(SimulatedCode, variants=variants), plan, variants
    )
    return Backend(
        lambda: target, SimulatedCode, lambda: pool, generic=generic, generic_target=for_any_size
    )
