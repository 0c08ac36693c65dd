# The target `service` runs migrate, the API, the workers and Ray's nodes that have no accelerator.
# `gpu` and `tpu` have vLLM. Ray needs the same Python and Ray on all nodes, so all share a base.

FROM python:3.12-slim-bookworm AS base
ENV UV_COMPILE_BYTECODE=1 UV_LINK_MODE=copy VIRTUAL_ENV=/opt/service PATH=/opt/service/bin:$PATH
WORKDIR /source
COPY pyproject.toml constraints.txt ./
# Only Ray's extra `default` has the agent that answers KubeRay's probes.
RUN --mount=type=cache,target=/root/.cache \
    pip install --constraint constraints.txt uv \
    && uv venv /opt/service \
    && echo 'ray[default]' > node.txt

# Without that file in its home, Ray asks the clouds' metadata servers where it is.
RUN useradd --create-home --uid 10001 --user-group queue \
    && echo '{}' > /home/queue/ray_bootstrap_config.yaml \
    && install --directory --owner queue --group queue /home/queue/.cache /secrets
ENV RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=file:///dev/null DO_NOT_TRACK=1
# An engine dies with its actor.
ENV RAY_process_group_cleanup_enabled=1
# Or an engine gives way to every other process.
ENV RAY_worker_niceness=0

FROM base AS wheel
COPY README.md LICENSE ./
COPY queue_service queue_service
COPY api api
COPY consumers consumers
COPY migrations migrations
RUN uv build --wheel --out-dir /wheel

# vLLM shares Ray's environment, since its workers on several hosts are Ray actors. It has its own
# pins for torch and much else, so ours hold only for what passes between nodes.
FROM base AS accelerated
# Triton compiles its kernels' launchers at run time.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends build-essential \
    && rm -rf /var/lib/apt/lists/* \
    && grep -E '^(aiokafka|asyncpg|pydantic|ray)==' constraints.txt >> node.txt

FROM accelerated AS gpu
RUN --mount=type=cache,target=/root/.cache \
    uv pip install --requirements node.txt --requirements pyproject.toml --extra server --extra vllm
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    uv pip install --no-cache --no-deps /wheel/*.whl
# NVIDIA's container toolkit reads the first. GKE mounts the driver at the second.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 10001
WORKDIR /home/queue
CMD ["queue-service", "--help"]

FROM accelerated AS tpu
RUN --mount=type=cache,target=/root/.cache \
    uv pip install --requirements node.txt --requirements pyproject.toml --extra server \
        'vllm-tpu>=0.32,<0.33'
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    uv pip install --no-cache --no-deps /wheel/*.whl
USER 10001
WORKDIR /home/queue
CMD ["queue-service", "--help"]

FROM base AS service
# `--build-arg TORCH_BACKEND=cpu` takes torch's CPU build, which saves about 5 GB.
ARG TORCH_BACKEND
RUN --mount=type=cache,target=/root/.cache \
    uv pip install --constraints constraints.txt --requirements node.txt \
        --requirements pyproject.toml --extra server --extra transformers \
        ${TORCH_BACKEND:+--torch-backend=$TORCH_BACKEND}
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    uv pip install --no-cache --no-deps /wheel/*.whl
USER 10001
WORKDIR /home/queue
CMD ["queue-service", "--help"]
