# From the repository's root:
#   docker build --file infra/Dockerfile --target cpu --tag shardmill:cpu .
#   docker build --file infra/Dockerfile --target gpu --tag shardmill:gpu .
#   docker build --file infra/Dockerfile --target beam-worker --tag shardmill:beam-worker .

# tfx-bsl has neither a wheel for Linux on Arm nor a source release.
ARG PLATFORM=linux/amd64
ARG EXTRAS=avro,delta,encoders,excel,iceberg,mlflow

# For Dataflow's workers. Beam's image has the entrypoint that they must start, and its tag must be the driver's
# version of Beam. Only the dependencies stay, because each job brings the driver's own Shardmill.
FROM --platform=$PLATFORM apache/beam_python3.11_sdk:2.78.0 AS beam-worker
ARG EXTRAS
RUN --mount=target=/source,rw pip install --no-cache-dir --constraint /source/constraints.txt "/source[$EXTRAS]" \
    && pip uninstall --yes shardmill

FROM --platform=$PLATFORM python:3.11-slim-bookworm AS base
ENV DO_NOT_TRACK=1 PREFECT_SERVER_ANALYTICS_ENABLED=false PREFECT_HOME=/prefect PYTHONUNBUFFERED=1
# The folder is open to any user, so that a container can run as the owner of the project's files.
RUN useradd --create-home --uid 1000 shardmill && install --directory --mode 1777 /prefect
WORKDIR /project

FROM base AS cpu
ARG EXTRAS
RUN --mount=target=/source,rw pip install --no-cache-dir --constraint /source/constraints.txt "/source[$EXTRAS]"
USER 1000
CMD ["shardmill", "--help"]

# CUDA's libraries come as wheels. The host needs NVIDIA's driver and container toolkit.
FROM base AS gpu
ARG EXTRAS
RUN --mount=target=/source,rw pip install --no-cache-dir --constraint /source/constraints.txt "/source[$EXTRAS,gpu]"
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000
CMD ["shardmill", "--help"]
