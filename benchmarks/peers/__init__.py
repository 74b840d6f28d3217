"""What Shardmill is compared with. Each is a script of its own."""
