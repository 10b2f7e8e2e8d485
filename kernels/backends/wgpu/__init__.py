"""The portable GPU back end: WGSL compute shaders, through wgpu."""
