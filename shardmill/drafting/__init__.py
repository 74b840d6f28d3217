"""`shardmill init`: from a sample of the data to a commented spec."""
