# One image runs every process of ours: migrate, the API, the workers and Ray's nodes.
# The target `gpu` adds vLLM. Ray needs the same Python and Ray on all nodes, so both share a base.

FROM python:3.12-slim-bookworm AS base
ENV UV_COMPILE_BYTECODE=1 UV_LINK_MODE=copy PATH=/opt/service/bin:$PATH
WORKDIR /source
COPY pyproject.toml constraints.txt ./
# `--build-arg TORCH_BACKEND=cpu` takes torch's CPU build, which saves about 5 GB.
ARG TORCH_BACKEND
RUN --mount=type=cache,target=/root/.cache \
    pip install --constraint constraints.txt uv \
    && uv venv /opt/service \
    && uv pip install --python /opt/service --constraints constraints.txt \
        --requirements pyproject.toml --extra server --extra transformers \
        ${TORCH_BACKEND:+--torch-backend=$TORCH_BACKEND}

# Without that file in its home, Ray asks the clouds' metadata servers where it is.
RUN useradd --create-home --uid 10001 queue \
    && echo '{}' > /home/queue/ray_bootstrap_config.yaml \
    && install --directory --owner queue --group queue /home/queue/.cache /secrets
ENV RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=file:///dev/null DO_NOT_TRACK=1

FROM base AS vllm
# Triton compiles its kernels' launchers at run time.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends build-essential \
    && rm -rf /var/lib/apt/lists/*
# An environment of its own, since vLLM pins another torch and transformers.
RUN --mount=type=cache,target=/root/.cache \
    uv venv /opt/vllm \
    && uv pip install --python /opt/vllm "$(sed -n 's/^vllm = \["\(.*\)"\]$/\1/p' pyproject.toml)"
ENV PATH=$PATH:/opt/vllm/bin NVIDIA_DRIVER_CAPABILITIES=compute,utility

FROM base AS wheel
COPY README.md LICENSE ./
COPY queue_service queue_service
COPY api api
COPY consumers consumers
COPY migrations migrations
RUN uv build --wheel --out-dir /wheel

FROM vllm AS gpu
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    uv pip install --no-cache --python /opt/service --no-deps /wheel/*.whl
USER 10001
WORKDIR /home/queue
CMD ["queue-service", "--help"]

FROM base AS service
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    uv pip install --no-cache --python /opt/service --no-deps /wheel/*.whl
USER 10001
WORKDIR /home/queue
CMD ["queue-service", "--help"]
