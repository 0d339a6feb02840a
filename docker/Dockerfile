# From the repository's root:
#   docker build -f docker/Dockerfile -t headrace .
#   docker build -f docker/Dockerfile -t headrace:gpu --build-arg VARIANT=gpu .
ARG BASE=debian:bookworm-slim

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

FROM python
# PyPI's PyTorch brings its own CUDA libraries, so the two variants differ in nothing else.
ARG VARIANT=cpu
ARG EXTRAS=s3
ARG CPU_TORCH_INDEX=https://download.pytorch.org/whl/cpu
COPY --from=wheel /wheel /wheel
RUN case "${VARIANT}" in \
        cpu) pip install --no-deps --index-url "${CPU_TORCH_INDEX}" torch ;; \
        gpu) apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev python3-dev ;; \
        *) echo "VARIANT must be cpu or gpu" >&2 && exit 1 ;; \
    esac \
    && pip install "$(ls /wheel/*.whl)[${EXTRAS}]" \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 1000 --home-dir /tmp headrace \
    && mkdir -p /opt/ml/model
COPY docker/conf /opt/djl/conf
COPY docker/entrypoint.sh /usr/local/bin/entrypoint.sh

# Only /tmp need be writable. Kernels, packed weights, downloads and models' environments go there.
ENV MODEL_SERVER_HOME=/opt/djl HOME=/tmp XDG_CACHE_HOME=/tmp/.cache LANG=C.UTF-8 HF_HUB_DISABLE_TELEMETRY=1 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
LABEL com.amazonaws.sagemaker.capabilities.accept-bind-to-port=true \
    com.amazonaws.sagemaker.capabilities.multi-models=true
USER 1000
WORKDIR /tmp
EXPOSE 8080
# Workers leave processes that only an init collects.
ENTRYPOINT ["tini", "-s", "--", "/usr/local/bin/entrypoint.sh"]
CMD ["serve"]
