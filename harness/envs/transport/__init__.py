"""How the pool reaches envs in other processes."""
