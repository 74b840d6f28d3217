# Given after compose.yaml, this lets the worker train on the host's GPUs.
services:
  worker:
    build: {target: gpu}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
