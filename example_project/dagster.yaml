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

run_coordinator:
  module: dagster
  class: QueuedRunCoordinator
  config:
    dequeue_interval_seconds: 1
