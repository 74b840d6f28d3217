# A deployment for a work pool whose workers have Shardmill installed and the project in /project.
# Register it with: prefect --no-prompt deploy --all --prefect-file infra/prefect.yaml
name: shardmill

pull:
  - prefect.deployments.steps.set_working_directory: {directory: /project}

deployments:
  - name: nightly
    entrypoint: shardmill.pipeline
    description: Each run reads the spec afresh.
    parameters: {spec: pipeline.yaml}
    # On a work pool this schedule counts, and not the spec's.
    schedules: [{cron: "0 2 * * *", timezone: UTC}]
    concurrency_limit: {limit: 1, collision_strategy: ENQUEUE}
    work_pool: {name: shardmill}
