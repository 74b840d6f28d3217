"""The Prefect flow and the command line. Private; installed as `shardmill._flows`."""
