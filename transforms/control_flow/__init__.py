"""The transforms' rules for higher-order primitives: calls, branches, loops and checkpoints."""
