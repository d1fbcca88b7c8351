# Docker if an engine answers and an image can be had, or else local processes.
kind: auto
base_image: python:3.12-slim-bookworm
cpu_torch: false # true for a smaller image from PyTorch's own index, or the URL of a mirror of that
