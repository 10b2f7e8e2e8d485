"""What the code generator and the driver share: an adapter's capabilities, and shaders."""

from dataclasses import dataclass
from typing import NamedTuple

from functrace.kernels.backends.wgpu import probe

MAX_WORKGROUPS = 65_535  # along one dimension of a dispatch


class Shader(NamedTuple):
    """`access` has a letter for each storage binding of group 0: "r" to read, "w" also to write.

    Unless it `is_checked`, it must keep every index in bounds by itself.
    """

    source: str
    access: str
    immediate_bytes: int = 0
    entry: str = "main"
    is_checked: bool = True


class UnsupportedError(Exception):
    """The adapter cannot run a kernel, so the CPU must. The message says what it lacks."""


@dataclass(frozen=True)
class Capabilities:
    """An array lies in buffers of `page_bytes`, a power of two that one binding can span."""

    is_software: bool
    processors: int  # an estimate, as no API tells
    subgroup_size: int  # the least that a shader may get; 1 without subgroup operations
    runs_in_lockstep: bool  # whether a subgroup's threads keep together without barriers
    keeps_fma: bool  # whether the driver is known never to take an FMA apart
    max_threads: int  # of a workgroup
    shared_bytes: int
    max_bindings: int
    page_bytes: int
    has_float64: bool
    has_int64: bool
    has_int64_atomics: bool
    has_float32_atomics: bool


def capabilities() -> Capabilities:
    return probe.chosen_adapter().capabilities
