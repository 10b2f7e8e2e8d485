"""Running a plan as CUDA graphs."""
