# Paste into a spec. `make test-cluster ENGINE=spark` runs options like these on Spark 3.5.
runner:
  type: spark
  workers: 32                              # tasks at once: the executors' cores together
  temp_dir: /mnt/shared/tmp                # only for a `preprocessing_fn`
  options:
    spark_master_url: spark://spark-master:7077
    # Beside each executor: python -m apache_beam.runners.worker.worker_pool_main --service_port 50000
    environment_type: EXTERNAL
    environment_config: localhost:50000
    environment_cache_millis: 600000       # keeps a Python worker, and its imports, from task to task
    sdk_worker_parallelism: 0              # one Python worker for each core
    job_server_jvm_properties: [-Dspark.executor.memory=2g]
