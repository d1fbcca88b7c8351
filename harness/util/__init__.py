"""Small helpers that the host and the workers share. They know nothing of runs."""
