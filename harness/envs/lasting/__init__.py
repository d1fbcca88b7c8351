"""Finds the state that outlives an episode in an env that has no get_state, and carries it to a new copy."""
