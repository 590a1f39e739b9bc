"""`shard_optimizer` and `shard_gradients`: each rank updates its share of the weights."""
