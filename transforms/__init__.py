"""Layer 4 (internal): rewrites from program to program, and the user's transforms made of them."""
