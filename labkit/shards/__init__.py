"""`shard_map`: which rank holds which part of each tensor, and which units are gathered."""

from labkit.shards.collect import shard_map
from labkit.shards.data import Memory, Piece, Unit
from labkit.shards.result import ShardMap

__all__ = ["Memory", "Piece", "ShardMap", "Unit", "shard_map"]
