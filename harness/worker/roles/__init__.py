"""The modules that a keeper starts. A stored run's image has them, so their names never change."""
