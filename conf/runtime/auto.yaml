# Docker or Podman if an engine answers and an image can be had, or else local processes.
kind: auto # set it with runtime=...
base_image: python:3.12-slim-bookworm # the image that ours is built on
torch: auto # the build of torch; auto goes by budget.gpus and the driver
image: null # a file from `harness image`, for Apptainer
