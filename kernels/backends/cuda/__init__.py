"""The CUDA back end: kernels as CUDA C through NVRTC, products by cuBLAS, a plan as one graph."""
