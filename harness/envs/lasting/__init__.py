"""Carries the state that outlives an episode to a new copy of an env, with or without get_state."""
