"""What all our shaders have in common: their entry point, and how their workgroups are numbered."""

import textwrap
from typing import NamedTuple

from functrace.core.types import ceil_div
from functrace.kernels.backends.wgpu.capabilities import MAX_WORKGROUPS, Shader, UnsupportedError
from functrace.kernels.backends.wgpu.codegen.linker import linked
from functrace.kernels.backends.wgpu.codegen.storage import Storage

_ENTRY = """@compute @workgroup_size({threads})
fn main(@builtin(workgroup_id) place: vec3u, @builtin(local_invocation_index) thread: u32) {{
  zero = place.z;
  {numbering}
{body}
}}"""


class Launchable(NamedTuple):
    """A shader, and its counts of workgroups along three dimensions."""

    shader: Shader
    grid: tuple[int, ...]
    groups: int = 0  # that do any work, if `launchable` numbers them


def _numbering(groups: int, at_once: int, piece: str = "") -> tuple[str, tuple[int, int, int]]:
    """The statements that find `group`, and the grid of a dispatch of so many `at_once`."""
    down = max(ceil_div(at_once, MAX_WORKGROUPS), 1)
    across = ceil_div(at_once, down)
    start = f"{piece} * {across * down} + " * bool(piece)
    guard = f" if group >= {groups} {{ return; }}" * (across * down != groups)
    return f"let group = {start}place.y * {across} + place.x;{guard}", (across, down, 1)


def _counters(count: int) -> str:
    fields = ", ".join(f"of{k}: u32" for k in range(count))
    return f"struct Counters {{ {fields} }}\nvar<immediate> counters: Counters;\n" * bool(count)


def launchable(
    storage: Storage, body: str, groups: int, threads: int, head: str = "", counters: int = 0
) -> Launchable:
    """`body` runs for each `group` and `thread`, after the declarations of `head`. It gets its
    `counters` as the immediates `counters.of0` and so on."""
    shared = sum(ceil_div(block.size, 16) * 16 for block in storage.blocks if block.is_shared)
    if shared > storage.capabilities.shared_bytes:
        raise UnsupportedError("the adapter has too little workgroup memory")
    numbering, grid = _numbering(groups, groups)
    entry = _ENTRY.format(threads=threads, numbering=numbering, body=textwrap.indent(body, "  "))
    source = _counters(counters) + "\n\n".join(filter(None, [head, entry, storage.declarations()]))
    shader = Shader(linked(source, storage.capabilities), storage.access, 4 * counters)
    return Launchable(shader, grid, groups)


def in_pieces(whole: Launchable, at_once: int) -> tuple[Launchable, int]:
    """A shader for about so many of the workgroups, and how many dispatches of it do them all.
    One more counter says which dispatch it is."""
    shader, count = whole.shader, whole.shader.immediate_bytes // 4
    numbering, grid = _numbering(whole.groups, at_once, f"counters.of{count}")
    source = shader.source.removeprefix(_counters(count))
    source = source.replace(_numbering(whole.groups, whole.groups)[0], numbering, 1)
    shader = shader._replace(source=_counters(count + 1) + source, immediate_bytes=4 * count + 4)
    return Launchable(shader, grid), ceil_div(whole.groups, grid[0] * grid[1])
