# The Dagster instance of `make dev`.
telemetry:
  enabled: false

# No newsletter dialog on the first visit.
nux:
  enabled: false

concurrency:
  runs:
    # Each run starts a JVM.
    max_concurrent_runs: 2

# Fails a run that is killed before it starts. The sensor fails one that is killed later.
run_monitoring:
  enabled: true
  poll_interval_seconds: 30

run_coordinator:
  module: dagster
  class: QueuedRunCoordinator
  config:
    dequeue_interval_seconds: 1
