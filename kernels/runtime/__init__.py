"""Running compiled programs: executables, memory, caches and profiling."""
