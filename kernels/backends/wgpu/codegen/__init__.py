"""From the GPU IR to WGSL."""
