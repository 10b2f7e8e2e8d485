"""The CUDA back end: fused CUDA C through NVRTC, replayed as a graph."""
