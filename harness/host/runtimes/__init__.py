"""Where workers run: in Docker containers, or as local processes."""
