"""Makes, checks and steps envs, and brings them back after a restart.

A trainer talks to a pool (`pool.py`). The pool reaches each `EnvHost` (`host.py`) through `transport/`, and a
host holds the envs of one process, each inside the checks of `checks/`.
"""
