"""Settings that load, and yet are unlikely to be what was meant."""

from collections.abc import Iterator

from queue_service.settings import Settings
from queue_service.tools.doctor.findings import Finding, Findings, listed, ok, warning


async def check_settings(settings: Settings, *, is_dev: bool) -> Findings:
    if settings.model_fields_set:
        whose = "Those of the running `dev`" if is_dev else "They"
        yield ok("settings", f"{whose} load. Models: {listed(settings.model_names) or 'none'}.")
    else:
        message = "None are given and no `dev` was found, so the defaults are checked."
        remedy = "Give --config, or the --data-dir of a running `queue-service dev`."
        yield warning("settings", message, remedy)
    for finding in _of_models(settings):
        yield finding
    if settings.auth == "none" and not is_dev:
        message = "With `auth: none`, whoever reaches the API can read every request."
        yield warning("settings.auth", message, "Set `auth: keys`, and run `keys create`.")
    kafka = settings.kafka
    if kafka.sasl_mechanism == "PLAIN" and not kafka.uses_tls:
        message = "Kafka's password crosses the network as plain text."
        yield warning("settings.kafka", message, "Use security_protocol SASL_SSL.")


def _of_models(settings: Settings) -> Iterator[Finding]:
    check = "settings.models"
    if not settings.models:
        yield warning(check, "Every request will be refused.", "Add an entry under `models`.")
    if len(settings.model_names) > 1 and settings.default_model is None:
        yield warning(check, "A request that names no model is refused.", "Set `default_model`.")
    for name in settings.model_names:
        pools = [model for model in settings.models if model.name == name]
        if not any(pool.replicas.max for pool in pools):
            message = f"{name} may have no replica, so its requests will wait."
            yield warning(check, message, "Raise its replicas.max.")
        if any(pool.engine.type == "vllm" and pool.accelerator is None for pool in pools):
            message = f"{name} runs vLLM and reserves no device, so Ray may put it on any node."
            yield warning(check, message, "Give it an `accelerator`.")
