"""`jit`: tracing once for each signature, compiling, and dispatch."""
