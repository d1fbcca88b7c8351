"""The restart policy, over one small runtime interface: Docker or local processes."""
