"""Slurm, through its own commands. They are called only inside a job, or where a config asks for Slurm."""
