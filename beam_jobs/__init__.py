"""Beam jobs: ingest, analyze and materialize. Private; installed as `shardmill._beam_jobs`."""
