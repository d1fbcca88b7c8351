"""A run's life as the host sees it: making, opening, forking, checking and stopping it."""
