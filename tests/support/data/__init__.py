"""Writing data for tests, and reading back what Shardmill has made of it."""
