# docker compose -f docker-compose.yml -f docker-compose.gpu.yml up
services:
  api:
    image: gmlaas-api-cuda # its own name, or an existing CPU image would be reused
    pull_policy: build
    build:
      args:
        TORCH_INDEX: ${GMLAAS_TORCH_INDEX:-https://download.pytorch.org/whl/cu130}
    command: [serve, --device, cuda] # without a GPU this is an error, not a silent fall back to the CPU
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]
