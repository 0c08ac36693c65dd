"""Warn about settings that are valid but probably not what the user meant."""

from collections.abc import Iterator

from queue_service.settings import Settings
from queue_service.tools.doctor.findings import Finding, Findings, listed, ok, warning


async def check_settings(settings: Settings, *, is_dev: bool) -> Findings:
    if settings.model_fields_set:
        whose = "The running `dev`'s settings" if is_dev else "The settings"
        models = listed(settings.model_names) or "none"
        yield ok("settings", f"{whose} are valid. Models: {models}.")
    else:
        message = "Found no settings file and no running `dev`, so the defaults are checked."
        remedy = "Give --config, or the --data-dir of a running `queue-service dev`."
        yield warning("settings", message, remedy)
    for finding in _check_models(settings):
        yield finding
    if settings.auth == "none" and not is_dev:
        message = "With `auth: none`, whoever reaches the API can read every request."
        yield warning("settings.auth", message, "Set `auth: keys`, and run `keys create`.")
    kafka = settings.kafka
    if kafka.sasl_mechanism == "PLAIN" and not kafka.uses_tls:
        message = "Kafka's password crosses the network as plain text."
        yield warning("settings.kafka", message, "Use security_protocol SASL_SSL.")


def _check_models(settings: Settings) -> Iterator[Finding]:
    check = "settings.models"
    if not settings.models:
        yield warning(
            check,
            "There are no models, so every request is refused.",
            "Add an entry under `models`.",
        )
    if len(settings.model_names) > 1 and settings.default_model is None:
        yield warning(check, "A request that names no model is refused.", "Set `default_model`.")
    for name in settings.model_names:
        pools = settings.pools(name)
        if not any(pool.replicas.max for pool in pools):
            message = f"{name} is limited to 0 replicas, so its requests will wait."
            yield warning(check, message, "Raise its replicas.max.")
        if any(pool.engine.type == "vllm" and pool.accelerator is None for pool in pools):
            message = f"{name} runs vLLM and reserves no device, so Ray may put it on any node."
            yield warning(check, message, "Give it an `accelerator`.")
