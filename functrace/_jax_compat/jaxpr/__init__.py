"""Programs as JAX shows them: jaxprs, over JAX's primitives and parameters.

A traced jaxpr is a view of a core `Program`. Its equations are translated only when somebody reads
them, and while they are unchanged it is the program that runs.
"""
