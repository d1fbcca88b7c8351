"""How a worker and its supervisor talk."""
