# Gives the worker NVIDIA GPUs, with one tensor-parallel rank on each.
#
#   GPUS=2 docker compose -f deploy/docker-compose.yml -f deploy/docker-compose.gpu.yml up --build

services:
  worker:
    command:
      - worker
      - ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      - --listen=0.0.0.0:9000
      - --metrics-listen=0.0.0.0:9090
      - --grammar=grammar:9001
      - --device=cuda
      - --tp-size=${GPUS:-1}
    shm_size: 4gb  # Ranks talk through shared memory.
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: ${GPUS:-1}
              capabilities: [gpu]
