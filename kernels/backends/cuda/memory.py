"""The memory of compiled code: a pool for its results, and an arena for its scratch.

Memory may be freed while queued work still uses it: its next user queues on the same stream.
"""

import functools
import threading

from functrace.kernels.allocator import Pool
from functrace.kernels.backends.cuda import driver
from functrace.kernels.backends.cuda.device import CUDA

# Guards the arena, cuBLAS's handle, the capture stream and the arguments of direct launches.
# A garbage collection inside it can run any code, so it must be re-entrant.
LOCK = threading.RLock()


@functools.cache
def pool() -> Pool:
    CUDA.reserves.append(made := Pool(CUDA.allocate, driver.limits().memory // 16))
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
