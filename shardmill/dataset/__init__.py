"""The shard format, the order of an epoch, and the readers."""
