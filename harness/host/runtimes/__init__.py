"""Where workers run: in Docker, Podman or Apptainer containers, or as local processes."""
