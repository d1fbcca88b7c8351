"""The benchmarks behind docs/benchmarks.md. scripts/benchmark.py runs them."""
