"""The CUDA back end: kernels as CUDA C through NVRTC, matmuls by cuBLAS, a plan as one graph."""
