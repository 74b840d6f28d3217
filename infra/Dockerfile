# From the repository's root:
#   docker build --file infra/Dockerfile --target cpu --tag shardmill:cpu .
#   docker build --file infra/Dockerfile --target gpu --tag shardmill:gpu .

FROM python:3.11-slim-bookworm AS base
ENV DO_NOT_TRACK=1 PREFECT_SERVER_ANALYTICS_ENABLED=false PREFECT_HOME=/prefect PYTHONUNBUFFERED=1
# The folder is open to any user, so that a container can run as the owner of the project's files.
RUN useradd --create-home --uid 1000 shardmill && install --directory --mode 1777 /prefect
WORKDIR /project

FROM base AS cpu
RUN --mount=target=/source,rw pip install --no-cache-dir --constraint /source/constraints.txt /source
USER 1000
CMD ["shardmill", "--help"]

# CUDA's libraries come as wheels. The host needs NVIDIA's driver and container toolkit.
FROM base AS gpu
RUN --mount=target=/source,rw pip install --no-cache-dir --constraint /source/constraints.txt "/source[gpu]"
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000
CMD ["shardmill", "--help"]
