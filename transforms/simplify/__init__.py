"""Target-independent simplification: inlining, constant folding, CSE and DCE."""
