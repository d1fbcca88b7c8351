"""CARLA, with the user's own task or with ours. It has met no real server. Start at `env.py`."""
