"""Translate a model file of RayLLM into an entry of `models`."""

import math
from collections.abc import Iterator
from typing import Any

from queue_service.base import wording
from queue_service.settings.engines import parse_switches
from queue_service.settings.parallelism import PIPELINE, TENSOR
from queue_service.settings.rayllm_args import modernise

Object = dict[str, Any]

_SECTIONS = ("engine_config", "scaling_config", "deployment_config")
_REPLICAS = {
    "min_replicas": "min",
    "max_replicas": "max",
    "initial_replicas": "initial",
    "upscale_delay_s": "up_delay",
    "downscale_delay_s": "down_delay",
    "target_num_ongoing_requests_per_replica": "target_in_flight",
    "target_ongoing_requests": "target_in_flight",
}
_DEFAULT_CONTEXT_LENGTHS = {"VLLMEngine": 2048, "EmbeddingEngine": 512}
_STRATEGIES = ("PACK", "STRICT_PACK", "SPREAD", "STRICT_SPREAD")
_GPUS_PER_HOST = 8
_MAX_IN_FLIGHT = 10_000


class _Section:
    """A section of the file. Reading a key removes it, so the keys that remain are unused."""

    def __init__(self, values: Any, prefix: str = "") -> None:
        if not isinstance(values, dict | None):
            raise ValueError(f"{prefix.rstrip('.')} must hold keys and values.")
        self.values: Object = {str(k): v for k, v in (values or {}).items() if v is not None}
        self.prefix = prefix
        self._subsections: list[_Section] = []

    def take(self, key: str, default: Any = None) -> Any:
        return self.values.pop(key, default)

    def subsection(self, key: str) -> "_Section":
        self._subsections.append(_Section(self.take(key), f"{self.prefix}{key}."))
        return self._subsections[-1]

    def number(self, key: str, default: float) -> float:
        try:
            if 0 <= (number := float(self.take(key, default))) < math.inf:
                return number
        except (TypeError, ValueError, OverflowError):
            pass
        raise ValueError(f"{self.prefix}{key} must be a number, 0 or more.")

    def choice(self, key: str, choices: tuple[str, ...]) -> str:
        """The first choice is the default."""
        if (value := self.take(key, choices[0])) not in choices:
            given = wording.quoted(value)
            raise ValueError(f"{self.prefix}{key} must be {' or '.join(choices)}, not {given}.")
        return str(value)

    def unused_keys(self) -> Iterator[str]:
        yield from (self.prefix + key for key in self.values)
        for subsection in self._subsections:
            yield from subsection.unused_keys()


def is_rayllm(document: Object) -> bool:
    return any(section in document for section in _SECTIONS)


def translate(document: Object) -> tuple[Object | None, list[str]]:
    """Return the entry (None if disabled) and the unused keys. Raises ValueError."""
    root = _Section(document)
    if not isinstance(enabled := parse_switches(root.take("enabled", True)), bool):
        raise ValueError("enabled must be true or false.")
    if not enabled:
        return None, []
    deployment, config = root.subsection("deployment_config"), root.subsection("engine_config")
    if (name := config.take("model_id")) is None:
        raise ValueError("engine_config.model_id is missing.")
    accelerator = _accelerator(root.subsection("scaling_config"), deployment)
    entry = {
        "name": name,
        "weights": _weights(config, name),
        "engine": _engine(config, accelerator),
        "accelerator": accelerator,
        **_generation(config.subsection("generation")),
        **_scaling(deployment),
    }
    unused = list(root.unused_keys())
    return {key: value for key, value in entry.items() if value is not None}, unused


def _weights(config: _Section, name: Any) -> Any:
    """A mirror takes precedence, as in RayLLM: it may hold a tuned model that the hub lacks."""
    mirrors = [
        config.subsection(f"{cloud}_mirror_config").take("bucket_uri") for cloud in ("s3", "gcs")
    ]
    return next(filter(None, mirrors), None) or config.take("hf_model_id", name)


def _engine(config: _Section, accelerator: Object | None) -> Object:
    kind = config.choice("type", tuple(_DEFAULT_CONTEXT_LENGTHS))
    kwargs = config.subsection("engine_kwargs")
    if accelerator is None:
        return {"type": "transformers"}
    args = {"max_model_len": config.take("max_total_tokens", _DEFAULT_CONTEXT_LENGTHS[kind])}
    if kind == "EmbeddingEngine":
        args["runner"] = "pooling"
    if tokenizer := config.take("tokenizer_id"):
        args["tokenizer"] = tokenizer
    if accelerator["hosts"] > 1 and PIPELINE not in kwargs.values:
        args[TENSOR] = accelerator["count"]
    current, kwargs.values = modernise(kwargs.values)
    return {"type": "vllm", "args": args | current}


def _accelerator(scaling: _Section, deployment: _Section) -> Object | None:
    workers, gpus = scaling.number("num_workers", 1), scaling.number("num_gpus_per_worker", 1)
    if workers < 1 or workers % 1:
        raise ValueError("scaling_config.num_workers must be a whole number above 0.")
    if gpus > 1:
        raise ValueError("scaling_config.num_gpus_per_worker is above 1: raise num_workers.")
    if not gpus:
        return None
    if gpus < 1:
        scaling.values["num_gpus_per_worker"] = gpus  # A replica holds whole GPUs.
    hosts = _hosts(int(workers), scaling.choice("placement_strategy", _STRATEGIES))
    per_host = int(workers) // hosts
    amounts = _resources(scaling, deployment)
    return {
        "count": int(workers),
        "hosts": hosts,
        "cpus": scaling.number("num_cpus_per_worker", 1) * per_host,
        "resources": {name: round(each * per_host, 4) for name, each in amounts.items() if each},
    }


def _hosts(workers: int, strategy: str) -> int:
    if "SPREAD" in strategy:
        return workers
    return workers // _GPUS_PER_HOST if strategy == "PACK" and not workers % _GPUS_PER_HOST else 1


def _resources(scaling: _Section, deployment: _Section) -> dict[str, float]:
    """Return a worker's resources. RayLLM's front actor may have named those of a CPU node."""
    worker = scaling.subsection("resources_per_worker")
    front = deployment.subsection("ray_actor_options").subsection("resources")
    amounts = {name: worker.number(name, 0) for name in list(worker.values)}
    kinds = [name for name in front.values if name.startswith("accelerator_type")]
    shared = [name for name in front.values if name in amounts] if amounts else kinds
    return {name: front.number(name, 0) for name in shared} | amounts


def _generation(generation: _Section) -> Object:
    stops = generation.take("stopping_sequences", [])
    stops = stops if isinstance(stops, list) else [stops]
    if any(isinstance(stop, list) for stop in stops):
        generation.values["stopping_sequences that are lists"] = stops
    generation.subsection("generate_kwargs")
    return {
        "prompt_format": generation.take("prompt_format") or None,
        "stop": [stop for stop in stops if not isinstance(stop, list) and stop != ""],
    }


def _scaling(deployment: _Section) -> Object:
    config = deployment.subsection("autoscaling_config")
    replicas = {ours: config.take(key) for key, ours in _REPLICAS.items() if key in config.values}
    cap = deployment.take("max_ongoing_requests") or deployment.take("max_concurrent_queries")
    return {
        "replicas": replicas or deployment.take("num_replicas"),
        "max_in_flight": min(cap, _MAX_IN_FLIGHT) if isinstance(cap, int) else cap,
    }
