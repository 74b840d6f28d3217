"""What the sections share: running and timing Shardmill, and a row of the table."""
