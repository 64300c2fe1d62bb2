"""The pictures of a shard map, one a file. Each has a `draw` that returns a figure."""
