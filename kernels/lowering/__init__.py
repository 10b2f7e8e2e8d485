"""Lowering of array equations to scalar expressions, and of those to loop nests."""
