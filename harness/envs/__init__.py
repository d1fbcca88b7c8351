"""Making and checking envs, the sidecar's two ends, and the driving simulator."""
