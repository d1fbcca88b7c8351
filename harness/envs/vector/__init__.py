"""Envs that step many at once themselves, under env.vector=true."""
