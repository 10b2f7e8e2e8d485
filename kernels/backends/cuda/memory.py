"""Device memory. It comes from CuPy's pool, so eager and compiled code share what either frees.

Memory may be freed while queued work still uses it: its next user queues on the same stream.
"""

import functools
import threading

from functrace.core.devices import CUDA, allocate_on_gpu
from functrace.kernels.backends.cuda import driver
from functrace.kernels.runtime.allocator import Block, Pool

# Guards the arena, cuBLAS's handle, the capture stream and the arguments of direct launches.
# A garbage collection inside it can run any code, so it must be re-entrant.
LOCK = threading.RLock()


def allocate(size: int) -> Block:
    pointer = allocate_on_gpu(size)
    return pointer.ptr, pointer


@functools.cache
def pool() -> Pool:
    CUDA.reserves.append(made := Pool(allocate, driver.limits().memory // 16))
    return made


class _Arena:
    """The scratch memory of every graph. They can share it, as they run one after another."""

    def __init__(self) -> None:
        self.release()

    @property
    def idle_bytes(self) -> int:
        return self.size

    def release(self) -> None:
        with LOCK:
            self.size, self.address, self._owner = 0, 0, None

    def grow(self, size: int) -> None:
        # Graphs are built again when the arena moves, so it grows with room to spare.
        size += min(size // 2, 16 << 20) + (1 << 20)
        self.release()
        self.address, self._owner = pool().allocate_anew(size)
        self.size = size


ARENA = _Arena()
CUDA.reserves.append(ARENA)
