"""Models, the training loop, evaluation and export. Private; installed as `shardmill._trainer`."""
