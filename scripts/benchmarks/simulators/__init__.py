"""Real simulators: what a step through the harness costs, and how a shipped config scores.

Each simulator has a module here, with:

- `OVERRIDES`, which choose its task;
- `TURN_STEPS`, a whole number of episodes, and `action(step)`, which is played in the env's own units;
- `bare_steps(n)`, the seconds for n such steps and their episodes' starts, with no code of the harness;
- `compare(bench)`, if it has a shipped config and an obvious controller.
"""
