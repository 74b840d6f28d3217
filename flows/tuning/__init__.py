"""`shardmill tune`: a search over settings, in which each try is a trial."""
