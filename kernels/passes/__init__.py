"""Passes from array IR to array IR, which leave only what fusion and bufferization handle."""
