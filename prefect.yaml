# Copy this file and sample_traces/nightly.toml into your project, adjust them, and run
# `prefect deploy --all`. The worker needs tracefit installed. docs/prefect.md has the steps.
name: tracefit

definitions:
  work_pool: &work_pool
    name: tracefit

# Entrypoints are installed modules, so your own flows/ folder is not in the way.
# Relative paths start in the folder that you deploy from.
deployments:
  - name: nightly
    entrypoint: tracefit.flows.nightly.nightly_flow
    work_pool: *work_pool
    schedules:
      - cron: "0 2 * * *"
        timezone: UTC
    # No concurrency_limit: runs of one experiment wait for each other by themselves.
    parameters:
      file: nightly.toml
      logs: [logs/]
      publish: published/
      # drop_tokens_before: 90d
      # For workers whose disks do not last, here and in the deployments below:
      # remote: s3://BUCKET/tracefit

  # The safety net for a worker that dies. A second worker, on another machine, makes it a better one.
  - name: reap
    entrypoint: tracefit.flows.reap.reap_flow
    work_pool: *work_pool
    schedules:
      - interval: 900

  # No schedule: start it from the UI, or with `prefect deployment run`, for any experiment file.
  - name: experiment
    entrypoint: tracefit.flows.experiment.experiment_flow
    work_pool: *work_pool

  # A plan for yesterday's traffic, with events for what needs attention. It rents nothing, and needs no
  # experiment file: docs/nightly.md. For this one alone, run `prefect deploy --name watch`.
  - name: watch
    entrypoint: tracefit.flows.watch.watch_flow
    work_pool: *work_pool
    schedules:
      - cron: "0 3 * * *"
        timezone: UTC
    parameters:
      logs: [logs/]
      question:
        trace: prod
        model: llama-3.1-8b
        ttft_ms: 2000
        tpot_ms: 50
        current: 2xH100
      # keep_days: 90
