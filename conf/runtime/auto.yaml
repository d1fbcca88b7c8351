# Docker if an engine answers and an image can be had, or else local processes.
kind: auto
base_image: python:3.12-slim-bookworm
