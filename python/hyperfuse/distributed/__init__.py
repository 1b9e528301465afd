"""Models on many devices."""

from hyperfuse.distributed._balance import BalancedBatchSampler, assign, mean_over_ranks
from hyperfuse.distributed._fsdp import shard
from hyperfuse.hstu._shards.shards import SequenceShards

__all__ = ["BalancedBatchSampler", "SequenceShards", "assign", "mean_over_ranks", "shard"]
