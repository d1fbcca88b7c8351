"""Reinforcement-learning runs that fit their memory budget and survive being killed."""
