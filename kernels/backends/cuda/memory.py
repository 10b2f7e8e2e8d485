"""The memory of compiled code: a pool for its results, and an arena for its scratch.

Memory may be freed while queued work still uses it: its next user queues on the same stream.
"""

import threading

from functrace.kernels.allocator import Pool
from functrace.kernels.backends.cuda import driver
from functrace.kernels.backends.cuda.device import selected_gpu
from functrace.kernels.backends.cuda.scope import per_gpu


@per_gpu
def pool() -> Pool:
    device = selected_gpu()
    device.reserves.append(made := Pool(device.allocate, driver.limits().memory // 16))
    return made


class Arena:
    """The scratch memory of a GPU's graphs. They can share it, as they run one after another."""

    def __init__(self) -> None:
        # It also guards cuBLAS's handle, the capture stream and the arguments of direct launches.
        # A garbage collection inside it can run any code, so it must be re-entrant.
        self.lock = threading.RLock()
        self.release()

    @property
    def idle_bytes(self) -> int:
        return self.size

    def release(self) -> None:
        with self.lock:
            self.size, self.address, self._owner = 0, 0, None

    def grow(self, size: int) -> None:
        # Graphs are built again when the arena moves, so it grows with room to spare.
        size += min(size // 2, 16 << 20) + (1 << 20)
        self.release()
        self.address, self._owner = pool().allocate_anew(size)
        self.size = size


_arenas: dict[int, Arena] = {}


def arena() -> Arena:
    """That of the selected GPU. Two threads must never get one each."""
    device, new = selected_gpu(), Arena()
    if _arenas.setdefault(device.index, new) is new:
        device.reserves.append(new)
    return _arenas[device.index]
