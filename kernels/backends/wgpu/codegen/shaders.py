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
  let group = place.y * {across} + place.x;{guard}
{body}
}}"""


class Launchable(NamedTuple):
    """A shader, and its counts of workgroups along three dimensions."""

    shader: Shader
    grid: tuple[int, ...]


def launchable(
    storage: Storage, body: str, groups: int, threads: int, head: str = "", immediate_bytes: int = 0
) -> Launchable:
    """`body` runs for each `group` and `thread`, after the declarations of `head`."""
    shared = sum(ceil_div(block.size, 16) * 16 for block in storage.blocks if block.is_shared)
    if shared > storage.capabilities.shared_bytes:
        raise UnsupportedError("the adapter has too little workgroup memory")
    down = max(ceil_div(groups, MAX_WORKGROUPS), 1)
    across = ceil_div(groups, down)
    guard = f"\n  if group >= {groups} {{ return; }}" * (across * down > groups)
    entry = _ENTRY.format(
        threads=threads, across=across, guard=guard, body=textwrap.indent(body, "  ")
    )
    source = "\n\n".join(filter(None, [head, entry, storage.declarations()]))
    shader = Shader(linked(source, storage.capabilities), storage.access, immediate_bytes)
    return Launchable(shader, (across, down, 1))
