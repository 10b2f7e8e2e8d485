"""Library kernels in LLVM IR: matmul, attention, factorizations and top-k."""
