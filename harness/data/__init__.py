"""Data in and out of a replay: Minari datasets, recordings and other runs, in the env's own units."""
