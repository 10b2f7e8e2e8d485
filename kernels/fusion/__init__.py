"""Kernel fusion: which values are materialized, and which equations share a kernel."""
