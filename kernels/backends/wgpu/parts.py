"""The parts of a `LibraryKernel` on wgpu. Each names its memory by position among the step's
buffers: the operands, then the results."""

import abc
from collections.abc import Callable, Sequence
from typing import NamedTuple

from functrace.core.dtypes import DType
from functrace.kernels.backends.wgpu.codegen.shaders import Launchable
from functrace.kernels.backends.wgpu.codegen.storage import Storage
from functrace.kernels.ir.plan import Layout


class Use(NamedTuple):
    position: int
    dtype: DType
    written: bool = False


class Generated(NamedTuple):
    """A shader that reaches its arrays through a `Storage`, which has a region for each use."""

    uses: Sequence[Use]
    generate: Callable[[Storage], Launchable]
    operations: int = 0


class Verbatim(NamedTuple):
    """A finished shader, whose binding k is exactly the step's buffer k."""

    launchable: Launchable


class Zeroing(NamedTuple):
    position: int


Part = Generated | Verbatim | Zeroing


class WgslKernel(abc.ABC):
    """A `LibraryKernel` on wgpu."""

    def reads_layout(self, position: int, layout: Layout) -> bool:
        return False

    @abc.abstractmethod
    def parts(self, layouts: Sequence[Layout | None]) -> Sequence[Part]:
        """What to run, in order, on operands with these layouts."""
