"""MLflow and Weights & Biases. A process on the host reads a run's files and sends them on.

So no worker needs a network or a key, and nothing that a tracker does can hold training up.
"""
