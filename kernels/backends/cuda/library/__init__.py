"""Library kernels: hand-written CUDA, and the choice between it and vendor libraries."""
