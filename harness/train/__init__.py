"""The jobs that hold an agent: training, the planner's probe and evaluation."""
