# Runs any ffm command, on a GPU if the host has NVIDIA's driver. From the repository's root:
#   docker build -f examples/docker/trainer.Dockerfile -t ffm-trainer .
# For a smaller image without CUDA, add --build-arg EXTRAS=gcp.
# TensorFlow's CUDA libraries and tfx-bsl are built for this platform.
# hadolint ignore=DL3029
FROM --platform=linux/amd64 python:3.13-slim-bookworm

# LightGBM needs the OpenMP runtime.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install -y --no-install-recommends libgomp1 \
    && rm -rf /var/lib/apt/lists/*

ARG EXTRAS=gpu,gcp
WORKDIR /opt/ffm
COPY pyproject.toml setup.py README.md LICENSE ./
COPY ffm_model ffm_model
COPY pipelines pipelines
# Versions are bounded in pyproject.toml.
# hadolint ignore=DL3013
RUN pip install --no-cache-dir ".[${EXTRAS}]" && useradd --create-home --uid 1000 ffm \
    && install -d -o 1000 /var/cache/ffm

# Compiled kernels go here. Mount a volume on it to keep them between runs.
ENV NUMBA_CACHE_DIR=/var/cache/ffm
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000
WORKDIR /home/ffm
ENTRYPOINT ["ffm"]
