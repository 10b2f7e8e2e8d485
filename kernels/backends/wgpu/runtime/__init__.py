"""From a plan to commands, and running those."""
