"""The scalar back end, which emits Numba source."""
