"""What schedules need to know of a GPU. The defaults are an H100's."""

from typing import NamedTuple


class Limits(NamedTuple):
    """Counts of threads and bytes are powers of two, where they shape a block or an access."""

    processors: int = 132  # streaming multiprocessors, or compute units
    subgroup: int = 32  # adjacent threads that can shuffle values; 1 if none can
    max_block: int = 1024  # threads
    max_threads: int = 2048  # that one processor holds at once
    registers: int = 65_536  # of one processor
    max_registers: int = 255  # of one thread
    shared_bytes: int = 48 << 10  # that one block may declare
    cache_bytes: int = 50 << 20  # of the last level
    vector_bytes: int = 16  # the widest load or store
    hertz: float = 1.755e9
    bandwidth: float = 3.35e12  # of memory, in bytes a second
    has_vector_atomics: bool = True  # that add four float32 numbers
    has_grid_barriers: bool = True
    host_seconds: float = 0.0  # to queue each launch, where no graph of them can be replayed
    has_exact_fma: bool = True  # then quotients can share a reciprocal, and still round correctly
