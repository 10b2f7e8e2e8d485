"""The vector back end, which emits LLVM IR with explicit SIMD."""
