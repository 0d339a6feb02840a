# From the repository's root:
#   docker build -f docker/Dockerfile -t headrace .
#   docker build -f docker/Dockerfile -t headrace:gpu --build-arg VARIANT=gpu .
ARG BASE=debian:bookworm-slim
ARG VARIANT=cpu

FROM ${BASE} AS python
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates tini python3 python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:${PATH} PIP_NO_CACHE_DIR=1

FROM python AS wheel
RUN apt-get update && apt-get install --yes --no-install-recommends default-jdk-headless
COPY . /source
RUN pip wheel --no-deps --wheel-dir /wheel /source/engines/python

FROM python AS compat-cpu
RUN mkdir /compat

# CUDA's forward compatibility libraries, which let an older data centre driver run PyTorch's CUDA 13.
FROM python AS compat-gpu
ARG CUDA_COMPAT_URL=https://conda.anaconda.org/conda-forge/linux-64/cuda-compat-impl-595.45.04-h676940d_0.conda
ARG CUDA_COMPAT_SHA256=501d1ba0dff19f595f5f5de5d7683b0741aa2e33097310bb53043d7ba0f0b549
RUN apt-get update && apt-get install --yes --no-install-recommends curl unzip zstd \
    && curl --fail --silent --show-error --location --output compat.zip "${CUDA_COMPAT_URL}" \
    && echo "${CUDA_COMPAT_SHA256} compat.zip" | sha256sum --check \
    && unzip -p compat.zip 'pkg-*' | tar --extract --zstd \
    && mv cuda-compat /compat

FROM compat-${VARIANT} AS compat

FROM python
# PyPI's PyTorch brings its own CUDA libraries.
ARG VARIANT
ARG EXTRAS=s3
ARG CPU_TORCH_INDEX=https://download.pytorch.org/whl/cpu
COPY --from=wheel /wheel /wheel
RUN case "${VARIANT}" in \
        cpu) pip install --no-deps --index-url "${CPU_TORCH_INDEX}" torch torchvision ;; \
        gpu) apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev python3-dev ;; \
    esac \
    && pip install "$(ls /wheel/*.whl)[torch${EXTRAS:+,}${EXTRAS}]" \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 1000 --home-dir /tmp headrace \
    && mkdir -p /opt/ml/model
COPY --from=compat /compat /usr/local/cuda/compat
COPY docker/conf /opt/djl/conf
COPY docker/entrypoint.sh /usr/local/bin/entrypoint.sh

# Only /tmp need be writable. Kernels, packed weights, downloads and models' environments go there.
ENV MODEL_SERVER_HOME=/opt/djl HOME=/tmp XDG_CACHE_HOME=/tmp/.cache LANG=C.UTF-8 HF_HUB_DISABLE_TELEMETRY=1 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
LABEL com.amazonaws.sagemaker.capabilities.accept-bind-to-port=true \
    com.amazonaws.sagemaker.capabilities.multi-models=true
# SageMaker expects root. Elsewhere `--user 1000` works too.
WORKDIR /tmp
EXPOSE 8080
ENTRYPOINT ["/usr/local/bin/entrypoint.sh"]
CMD ["serve"]
