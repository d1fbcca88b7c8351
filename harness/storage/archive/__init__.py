"""The archive of a user's code, and which files stay out of it."""
