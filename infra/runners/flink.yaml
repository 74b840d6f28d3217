# Paste into a spec. `make test-cluster` runs options like these on Flink 2.1.
runner:
  type: flink
  workers: 32                              # Flink's `parallelism`
  temp_dir: /mnt/shared/tmp                # only for a `preprocessing_fn`
  options:
    flink_master: flink-jobmanager:8081
    flink_version: "2.1"                   # the cluster's own
    # Beside each task manager: python -m apache_beam.runners.worker.worker_pool_main --service_port 50000
    environment_type: EXTERNAL
    environment_config: localhost:50000
    environment_cache_millis: 600000       # keeps a Python worker, and its imports, from task to task
    sdk_worker_parallelism: 0              # one Python worker for each core
    number_of_execution_retries: 3         # so that the job outlives a task manager
