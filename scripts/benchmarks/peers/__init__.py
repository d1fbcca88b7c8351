"""Other tools on the harness's own workloads. Each takes its settings from the same config."""
