"""Programs over several devices: shard_map, and the partitioning of jit."""
