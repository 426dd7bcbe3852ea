# One image for Ray's head, its GPU and CPU workers, and `embedforest serve`. From the repository's root:
#   docker build --file cluster/Dockerfile --tag REGISTRY/embedforest:0.1.0 .
FROM python:3.11-slim-bookworm

# LightGBM needs libgomp, Ray's launcher ssh and rsync, and KubeRay's probes wget.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends libgomp1 openssh-client rsync wget \
    && rm -rf /var/lib/apt/lists/*

# PyPI's torch brings its own CUDA libraries, so a GPU node needs only the driver. torch and XGBoost each bring
# an NCCL, and both write libnccl.so.2, so only torch's is kept: https://github.com/dmlc/xgboost/issues/10729
SHELL ["/bin/bash", "-o", "pipefail", "-c"]
WORKDIR /opt/embedforest
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY def def
RUN pip install --no-cache-dir --constraint constraints.txt . \
    && nccl=$(pip freeze | grep '^nvidia-nccl-cu13==') \
    && pip uninstall --yes nvidia-nccl-cu12 \
    && pip install --no-cache-dir --force-reinstall --no-deps "$nccl" \
    && useradd --create-home --uid 1000 embedforest

# GKE mounts the driver's libraries there.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    RAY_AUTH_MODE=token \
    RAY_USAGE_STATS_ENABLED=0 \
    MLFLOW_DISABLE_TELEMETRY=true
USER 1000
WORKDIR /home/embedforest
CMD ["embedforest", "--help"]
