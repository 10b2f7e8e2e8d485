"""From the loop IR to CUDA C, and through NVRTC to machine code."""
