"""The passes that fix every sharding and collective, the same on all ranks."""
