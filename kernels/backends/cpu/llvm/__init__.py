"""Building LLVM IR: instructions and vector maths functions."""
