"""The first process of a worker, which measures the work and outlives it."""
