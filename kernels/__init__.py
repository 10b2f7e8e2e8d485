"""Layer 3 (internal): from a program to machine code. It knows nothing of derivatives."""
