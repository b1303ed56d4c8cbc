# A Beam worker for Dataflow or Flink, with ffm already installed. From the repository's root:
#   docker build -f examples/docker/worker.Dockerfile -t ffm-worker .
# The tag must be the Beam version that launches the jobs.
# hadolint ignore=DL3029
FROM --platform=linux/amd64 apache/beam_python3.13_sdk:2.79.0

WORKDIR /opt/ffm
COPY pyproject.toml setup.py README.md LICENSE ./
COPY ffm_model ffm_model
COPY pipelines pipelines
# Versions are bounded in pyproject.toml.
# hadolint ignore=DL3013
RUN pip install --no-cache-dir ".[gcp]"

# Workers then use the installed packages, instead of making an environment of their own.
ENV RUN_PYTHON_SDK_IN_DEFAULT_ENVIRONMENT=1
# A worker's processes share the compiled kernels here.
ENV NUMBA_CACHE_DIR=/var/cache/ffm
WORKDIR /
