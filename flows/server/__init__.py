"""`shardmill serve`. This process speaks HTTP, and a child process for each version scores the rows."""
