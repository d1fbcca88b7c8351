"""The memory and GPUs that this machine's runs hold, and the line of those that wait."""
