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
  alice: *gpu
  bob: *gpu
  carol: *gpu
  dave: *gpu
