# The sites train on the host's NVIDIA GPUs, through the NVIDIA Container Toolkit:
#   docker compose -f docker-compose.yml -f deploy/compose.gpu.yml up --build
x-gpu: &gpu
  deploy:
    resources:
      reservations:
        devices:
          - driver: nvidia
            count: all
            capabilities: [gpu]

services:
  prepare:
    build:
      args:
        TORCH_INDEX: https://pypi.org/simple # Its Linux wheels are the CUDA build.
  alice: *gpu
  bob: *gpu
  carol: *gpu
  dave: *gpu
