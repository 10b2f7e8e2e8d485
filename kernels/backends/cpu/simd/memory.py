"""A kernel's loads and stores, as the best vector instructions for each one's stride."""

import functools
from collections.abc import Sequence

import numpy as np

from functrace.core.dtypes import BOOL, DType, uint8
from functrace.kernels.backends.cpu.library import microkernels
from functrace.kernels.backends.cpu.llvm.builder import (
    Function,
    Integer,
    Value,
    constant,
    constants,
)
from functrace.kernels.backends.cpu.llvm.instructions import arithmetic, literal, stored_element_of
from functrace.kernels.backends.cpu.machine import processor
from functrace.kernels.backends.cpu.schedule.cost_model import MAX_SHUFFLED_STRIDE
from functrace.kernels.backends.cpu.schedule.predicates import inside_when
from functrace.kernels.backends.cpu.simd.values import ValueEmitter, fits_32
from functrace.kernels.ir.loop import Kernel, Store
from functrace.kernels.ir.scalar import INDEX, Index, Load, Node, Op
from functrace.kernels.ir.sizes import greatest, key_of, varies
from functrace.primitives.reductions import identity


def tile_element(dtype: DType) -> str:
    """Narrow elements are transposed as words."""
    return "i32" if dtype.itemsize < 4 else stored_element_of(dtype)


class MemoryEmitter(ValueEmitter):
    def __init__(self, f: Function, kernel: Kernel, slots: Sequence[Value]) -> None:
        super().__init__(f)
        self.kernel = kernel
        self.slots = list(slots)
        # By partial slot: a vector accumulator for each element of its row, and their length.
        self.totals: dict[int, tuple[Value, int]] = {}
        self.inside_when = inside_when(kernel)
        self.padded: set[int] = set()  # partial slots with room for a vector past their end

    def _read(
        self, pointer: Value, dtype: DType, lanes: int = 0, mask: Value | None = None
    ) -> Value:
        value = self.f.load(pointer, stored_element_of(dtype), lanes, mask)
        return self.f.binary("icmp ne", value, 0) if dtype in BOOL else value

    def _write(self, pointer: Value, dtype: DType, value: Value, mask: Value | None = None) -> None:
        self.f.store(pointer, self.f.cast("zext", value, "i8") if dtype in BOOL else value, mask)

    def _update(self, pointer: Value, dtype: DType, op: Op | None, value: Value) -> None:
        if op:
            value = arithmetic(self.f, op, dtype, self._read(pointer, dtype, value.lanes), value)
        self._write(pointer, dtype, value)

    def _spilled(self, dtype: DType, vector: Value) -> Value:
        pointer = self.f.allocate(stored_element_of(dtype), vector.lanes)
        self._write(pointer, dtype, vector)
        return pointer

    def _address(self, slot: int, index: Integer) -> Value:
        return self.f.at(self.slots[slot], stored_element_of(self.kernel.slots[slot].dtype), index)

    def _places(self, slot: int, index: Node, guard: Value | None = None) -> tuple[Value, Value]:
        """An address, and each lane's offset from it. Lanes that fail a `guard` get element 0."""
        assert self.vectors
        f, (variable, lanes, _) = self.f, self.vectors
        moving = [(x, k) for x, k in index.affine.terms if variable in x.free]
        # Neighbouring elements then share their offsets.
        if guard is None and len(moving) == 1 and not varies(step := moving[0][1]):
            atom = moving[0][0]
            if (
                atom is not variable
                and self._is_vector(atom)
                and abs(step) * max(-atom.low, atom.high) < 2**31
            ):
                still = Index(
                    index.affine.constant, tuple(t for t in index.affine.terms if t[0] is not atom)
                )
                if all(x.dtype == INDEX and not self._is_vector(x) for x, _ in still.terms):
                    offsets = f.binary("mul", self._narrow(atom, lanes), step)
                    return self._address(slot, self._affine(still)), offsets
        offsets = (self._narrow if fits_32(index) else self.value)(index, lanes)
        if guard:
            offsets = f.select(guard, offsets, constant(0, offsets.element, lanes))
        return self.slots[slot], offsets

    def _lane_addresses(self, slot: int, index: Node, guard: Value | None = None) -> list[Value]:
        """Those of the active lanes. LLVM would compute them in vectors, and take those apart."""
        assert self.vectors
        f, element = self.f, stored_element_of(self.kernel.slots[slot].dtype)
        active = range(self.vectors.active)
        if guard is None and (step := self._step(index)):
            first = self._address(slot, self.values[index])
            return [f.at(first, element, k * step) for k in active]
        start, offsets = self._places(slot, index, guard)
        return [f.at(start, element, f.extract(offsets, k)) for k in active]

    def _has_own_lanes(self, dtype: DType) -> bool:
        """Whether scalar loads and stores beat LLVM's gathers, scatters and masked stores."""
        assert self.vectors
        has_instruction = dtype.itemsize >= 4 and processor().vector_bytes == 64
        return not has_instruction and not varies(self.vectors.active)

    def _vector_addresses(self, slot: int, index: Node, guard: Value | None = None) -> Value:
        start, offsets = self._places(slot, index, guard)
        return self.f.at(start, stored_element_of(self.kernel.slots[slot].dtype), offsets)

    def _span(
        self, slot: int, index: Node, step: int, mask: Value | None
    ) -> tuple[Value, list[int], Value | None]:
        """For evenly spaced lanes: where they start in memory, each one's place from there, and
        which of those places to touch."""
        assert self.vectors
        f, lanes, first = self.f, self.vectors.lanes, self.values[index]
        if step == 1:
            return self._address(slot, first), list(range(lanes)), mask
        if step == -1:
            places, last = list(range(lanes))[::-1], f.binary("sub", first, lanes - 1)
            return self._address(slot, last), places, mask and f.shuffle(mask, places)
        # Not one shuffle with zeros: LLVM 22 can lose those, and then touches the whole span.
        spread = constants((k % step == 0 for k in range(lanes * step)), "i1")
        if mask:
            repeated = f.shuffle(mask, [k // step for k in range(lanes * step)])
            spread = f.binary("and", repeated, spread)
        return self._address(slot, first), list(range(0, lanes * step, step)), spread

    def _spaced(self, slot: int, index: Node, step: int) -> Value:
        """The active lanes' elements, from two plain loads that overlap so as to end at the last.

        A masked load is slower, and for bytes most processors have none. Idle lanes repeat one.
        """
        assert self.vectors
        f, dtype, (_, lanes, active) = self.f, self.kernel.slots[slot].dtype, self.vectors
        length = (active - 1) * step + 1
        half = 1 << length.bit_length() - 1
        starts = self.values[index], f.binary("add", self.values[index], length - half)
        low, high = (f.load(self._address(slot, x), stored_element_of(dtype), half) for x in starts)
        offsets = (min(lane, active - 1) * step for lane in range(lanes))
        value = f.shuffle(low, [k if k < half else k + 2 * half - length for k in offsets], high)
        return f.binary("icmp ne", value, 0) if dtype in BOOL else value

    def _gather(self, slot: int, index: Node, guard: Value | None, mask: Value | None) -> Value:
        assert self.vectors
        f, (dtype, size, _), lanes = self.f, self.kernel.slots[slot], self.vectors.lanes
        has_instruction = dtype.itemsize >= 4 and processor().vector_bytes == 64
        if has_instruction or not size:
            return self._read(self._vector_addresses(slot, index), dtype, lanes, mask)
        # LLVM would branch around each lane's load. Instead, those masked off read element 0.
        if self._has_own_lanes(dtype):
            places = self._lane_addresses(slot, index, guard)
            found = f.vector([f.load(x, stored_element_of(dtype)) for x in places], lanes)
            found = f.binary("icmp ne", found, 0) if dtype in BOOL else found
        else:
            found = self._read(
                self._vector_addresses(slot, index, guard), dtype, lanes, self._in_range()
            )
        return f.select(guard, found, literal(0, dtype, lanes)) if guard else found

    def _fetch(
        self, slot: int, index: Node, guard: Value | None, was_stored: bool = False
    ) -> Value:
        """A vector of elements, with zeros where `guard` is false."""
        assert self.vectors
        dtype, lanes, step = self.kernel.slots[slot].dtype, self.vectors.lanes, self._step(index)
        f, mask, is_narrow = self.f, self._in_range(guard), dtype.itemsize < 4
        if not step or not -1 <= step <= MAX_SHUFFLED_STRIDE:
            return self._gather(slot, index, guard, mask)

        def masked() -> list[Value]:
            pointer, places, touched = self._span(slot, index, step, mask)
            span = self._read(pointer, dtype, lanes * abs(step), touched)
            return [span if step == 1 else f.shuffle(span, places)]

        if varies(self.vectors.active):
            return masked()[0]
        # A masked load waits for earlier stores to finish, and loads of the same pieces do not.
        active, is_tail = self.vectors.active, not guard and step == 1 and mask and not is_narrow
        if is_tail and (was_stored or int(active).bit_count() == 1):
            pointer = self._address(slot, self.values[index])
            return f.widened(f.load(pointer, stored_element_of(dtype), active), lanes)
        if guard is None:
            is_plain = step > 1 or step == 1 and is_narrow and mask is not None
            return self._spaced(slot, index, step) if is_plain else masked()[0]
        last_start = self.kernel.slots[slot].size - 1 - (self.vectors.active - 1) * step
        if not is_narrow or step < 0 or last_start < 0:
            return masked()[0]
        # The mask matters for safety only at the ends of the array.
        plain = lambda: [f.select(guard, self._spaced(slot, index, step), literal(0, dtype, lanes))]
        return f.either(f.binary("icmp ule", self.values[index], last_start), plain, masked)[0]

    def _load(self, node: Load) -> Value:
        f, (index, *guard) = self.f, node.operands
        f.end_long_block(self.slots[node.slot])
        enough = self.inside_when.get(node)
        if enough is not None and all(self.decided.get(x) == value for x, value in enough):
            guard = []
        if guard and guard[0] in self.decided and not self.decided[guard.pop()]:
            return literal(0, node.dtype)
        if lanes := self._lanes_of([index]):
            return self._fetch(node.slot, index, self.value(guard[0], lanes) if guard else None)
        if not guard:
            return self._read(self._address(node.slot, self._first_lane(index)), node.dtype)
        inside = self._first_lane(guard[0])
        inside = f.extract(inside, 0) if inside.lanes else inside
        pointer = self._address(node.slot, f.select(inside, self.values[index], constant(0)))
        return f.select(inside, self._read(pointer, node.dtype), literal(0, node.dtype))

    def _store_interleaved(self, stores: list[Store]) -> list[Store]:
        """Write as one vector the stores that fill each other's gaps, and return the others."""
        if self.vectors is None or varies(self.vectors.active):
            return stores
        families, rest = {}, []  # type: ignore[var-annotated]
        for store in stores:
            step, base = self._step(store.index), store.index.affine.terms
            is_plain = not (store.mask or self.kernel.has_write_conflicts)
            if step and 1 < step <= 2 * MAX_SHUFFLED_STRIDE and is_plain:
                terms = tuple((atom, key_of(k)) for atom, k in base)
                families.setdefault((store.slot, terms, step, store.combine), []).append(store)
            else:
                rest.append(store)
        for (_, _, step, _), members in families.items():
            members.sort(key=lambda s: s.index.affine.constant)
            while members:
                family, first = members[:step], members[0].index.affine.constant
                if [s.index.affine.constant - first for s in family] == list(range(step)):
                    self._store_together(family)
                    del members[:step]
                else:
                    rest.append(members.pop(0))
        return rest

    def _store_together(self, family: Sequence[Store]) -> None:
        assert self.vectors
        f, (_, lanes, active), step, op = self.f, self.vectors, len(family), family[0].combine
        parts, dtype = [self.value(store.value, lanes) for store in family], family[0].value.dtype
        if dtype in BOOL and not op:  # bytes shuffle well, and bits do not
            parts, dtype = [f.cast("zext", x, "i8") for x in parts], uint8
        while len(parts) > 1:
            parts += parts[: len(parts) % 2]
            parts = [f.shuffle(a, range(2 * a.lanes), b) for a, b in zip(parts[::2], parts[1::2])]
        merged = f.shuffle(parts[0], [k % step * lanes + k // step for k in range(step * active)])
        self._update(self._address(family[0].slot, self.values[family[0].index]), dtype, op, merged)

    def _store(self, store: Store) -> None:
        f, slot, op, dtype = self.f, store.slot, store.combine, store.value.dtype
        if store.mask and not self.value(store.mask).lanes:
            with f.when(self.value(store.mask)):  # a masked store is slow on some processors
                self._store(store._replace(mask=None))
        elif self._has_lane_totals(store):
            start, length = self.totals[slot]
            place = f.affine((self._first_lane(store.index), length))
            self._accumulate(f.at(start, stored_element_of(dtype), place), store)
        elif self.vectors and op and slot in self.padded and self._covers_row(store):
            # Whole vectors, as a load that follows a narrower store has to wait for it.
            self._accumulate(self._address(slot, self.values[store.index]), store)
        elif self.kernel.has_write_conflicts and self.vectors and self._step(store.index) != 1:
            self._store_serially(store)
        elif lanes := self._lanes_of([store.index, store.mask or store.index]):
            mask = self._in_range(guard := self.value(store.mask, lanes) if store.mask else None)
            value, step = self.value(store.value, lanes), self._step(store.index)
            if op:
                value = arithmetic(f, op, dtype, self._fetch(slot, store.index, guard, True), value)
            has_gaps = not guard and step != 1 and (step != -1 or mask)
            if (
                not step
                or not -1 <= step <= MAX_SHUFFLED_STRIDE
                or has_gaps
                and self._has_own_lanes(dtype)
            ):
                return self._scatter(slot, store.index, value, guard)
            if step == 1 and not store.mask and self.vectors:
                value = f.cast("zext", value, "i8") if dtype in BOOL else value
                pointer = self._address(slot, self.values[store.index])
                f.store_first(pointer, value, self.vectors.active)
                return
            pointer, places, mask = self._span(slot, store.index, step, mask)
            order = places if step == -1 else [k // step for k in range(lanes * step)]
            self._write(pointer, dtype, value if step == 1 else f.shuffle(value, order), mask)
        else:
            value = self._uniform_value(store)
            self._update(self._address(slot, self._first_lane(store.index)), dtype, op, value)

    def _covers_row(self, store: Store) -> bool:
        """Whether its vectors lie side by side in a partial slot, so that none overlaps another."""
        assert self.vectors
        return self._step(store.index) == 1 and store.index.free == {self.vectors.variable}

    def _has_lane_totals(self, store: Store) -> bool:
        in_grid = self.vectors is not None and self.vectors.variable in self.kernel.grid
        return in_grid and store.slot in self.totals

    def _scatter(self, slot: int, index: Node, value: Value, guard: Value | None) -> None:
        f, dtype = self.f, self.kernel.slots[slot].dtype
        if guard or not self._has_own_lanes(dtype):
            return self._write(
                self._vector_addresses(slot, index), dtype, value, self._in_range(guard)
            )
        value = f.cast("zext", value, "i8") if dtype in BOOL else value
        for lane, place in enumerate(self._lane_addresses(slot, index)):
            f.store(place, f.extract(value, lane))

    def _store_serially(self, store: Store) -> None:
        """Conflicting lanes store one by one. Masked ones go to a dummy, with no branch."""
        assert self.vectors
        f, dtype, (_, lanes, active) = self.f, store.value.dtype, self.vectors
        if store.combine and dtype not in BOOL and not varies(active):
            # The index is clamped, so a masked lane may as well combine what changes nothing.
            op, value = store.combine, self.value(store.value, lanes)
            neutral = -0.0 if op == Op.ADD and dtype.kind == "f" else identity(op, dtype)
            if store.mask:
                value = f.select(
                    self.value(store.mask, lanes), value, literal(neutral, dtype, lanes)
                )
            for lane, place in enumerate(self._lane_addresses(store.slot, store.index)):
                self._update(place, dtype, op, f.extract(value, lane))
            return
        element, spare = stored_element_of(dtype), f.allocate(stored_element_of(dtype), 1)
        self._write(spare, dtype, literal(0, dtype))
        places = self._address(store.slot, self.value(store.index, lanes))
        if store.mask:
            places = f.select(self.value(store.mask, lanes), places, f.splat(spare, lanes))
        f.store(pointers := f.allocate("ptr", lanes), places)
        values = self._spilled(dtype, self.value(store.value, lanes))

        def one_lane(lane: Value) -> None:
            place, value = f.word(pointers, lane), self._read(f.at(values, element, lane), dtype)
            self._update(place, dtype, store.combine, value)

        f.loop(0, active, 1, one_lane)

    def _uniform_value(self, store: Store) -> Value:
        """What a store to a uniform address writes: its lanes reduced, or else all equal."""
        if self.vectors and store.partial and store.combine:
            terms = self._or_identity(store.combine, store.value)
            return self._horizontal(store.combine, store.value.dtype, terms)
        value = self.value(store.value)
        return self.f.extract(value, 0) if value.lanes else value

    def _accumulate(self, pointer: Value, store: Store) -> None:
        assert self.vectors and store.combine
        dtype = store.value.dtype
        total = self._read(pointer, dtype, self.vectors.lanes)
        value = self._or_identity(store.combine, store.value)
        self._write(pointer, dtype, arithmetic(self.f, store.combine, dtype, total, value))

    def _tile_row(self, tile: Value, dtype: DType, row: Value, lanes: int) -> Value:
        f, wide = self.f, tile_element(dtype)
        words = f.load(f.at(tile, wide, f.affine((row, lanes))), wide, lanes)
        if dtype in BOOL:
            return f.binary("icmp ne", words, 0)
        return f.cast("trunc", words, stored_element_of(dtype)) if dtype.itemsize < 4 else words

    def _transposed_tile(self, load: Load, rows: Value, most: int) -> Value:
        """Transpose a tile of a load onto the stack: a vector for each of the next `rows` values,
        at most `most`, of the variable along which the load is contiguous."""
        assert self.vectors
        f, (variable, lanes, active), element = self.f, self.vectors, stored_element_of(load.dtype)
        corner, stride = self._affine(load.index.affine), load.index.affine.coefficient(variable)
        source = microkernels.Matrix(self._address(load.slot, corner), stride)
        wide = tile_element(load.dtype)
        if len(load.operands) > 1 or wide != element:  # first copy what lies inside the array
            source = microkernels.Matrix(f.allocate(wide, lanes * most), most)
            size = self.kernel.slots[load.slot].size

            def copy_line(lane: Value) -> None:
                start = f.affine((lane, stride), offset=corner)
                read = functools.partial(f.load, self._address(load.slot, start), element, most)

                def masked() -> list[Value]:
                    places = f.binary("add", f.splat(start, most), constants(range(most), "i64"))
                    return [read(f.binary("icmp ult", places, size))]

                inside = f.binary("icmp ult", start, greatest(size - most + 1, 0))
                (line,) = f.either(inside, lambda: [read()], masked)
                line = line if wide == element else f.cast("zext", line, wide)
                f.store(f.at(source.start, wide, f.affine((lane, most))), line)

            f.loop(0, active, 1, copy_line)
        tile = f.allocate(wide, most * lanes)
        same_size = np.dtype(f"f{max(load.dtype.itemsize, 4)}")
        microkernels.pack(f, same_size, source, (rows, active), tile, lanes, 0, transposed=True)
        return tile
