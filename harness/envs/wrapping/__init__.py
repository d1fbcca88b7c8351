"""Looks through the wrappers round an env: at its layers, its own rewards, and what each wrapper does."""
