"""The simulators that the harness ships, or drives."""
