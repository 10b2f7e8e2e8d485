"""A differential fuzzer of whole random programs. `python -m tests.fuzz --help` runs it."""
