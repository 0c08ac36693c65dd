"""Read the settings file, apply overrides from the environment, and validate the result."""

import copy
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic import BaseModel, SecretStr, ValidationError
from pydantic_core import ErrorDetails

from queue_service.base.validation import describe
from queue_service.base.yaml_files import YamlFileError, parse_yaml, read_yaml
from queue_service.settings import adapters, model_files, rayllm
from queue_service.settings.kafka import KafkaSettings
from queue_service.settings.models import ModelSettings
from queue_service.settings.service import Settings

_SHORTHANDS = {"engine": ["type"], "accelerator": ["type"], "replicas": ["min", "max"]}
"""The keys that a bare value stands for, as in `replicas: 2`."""


class SettingsError(ValueError):
    """The settings can't be used. The message lists every error."""


def load_settings(
    path: Path | None,
    environ: Mapping[str, str] = os.environ,
    on_read: Callable[[Path], None] = lambda _: None,
) -> Settings:
    """The settings in `path`, or the defaults, with the `QS_…` overrides.

    `on_read` gets each file just before it is read.
    """
    document, folder = {}, path.parent if path else Path()
    if path is not None:
        on_read(path)
        document = _read(path)
    # QS_MODELS may name files, and QS_MODELS__0__… may change what a file says.
    within_models = sorted(name for name in environ if name.upper().startswith("QS_MODELS__"))
    for name in sorted(environ.keys() - within_models):
        _override(document, name, environ[name])
    files = _read_model_files(document, folder, on_read)
    for name in within_models:
        _override(document, name, environ[name])
    return _validate(document, str(path or "the environment"), files, folder)


def parse_settings(document: Mapping[str, Any], origin: str = "the given values") -> Settings:
    document = dict(document)
    return _validate(document, origin, _read_model_files(document, Path(), lambda _: None), Path())


def load_kafka_settings(given: Mapping[str, Any]) -> KafkaSettings:
    """The `QS_KAFKA__…` variables with `given` laid over them. Empty values count as unset."""
    document: dict[str, Any] = {"kafka": {}}
    for name in sorted(name for name in os.environ if name.upper().startswith("QS_KAFKA__")):
        _override(document, name, os.environ[name])
    layers = (document["kafka"], given)
    kafka = {name: value for layer in layers for name, value in layer.items() if value}
    try:
        return KafkaSettings.model_validate(kafka)
    except ValidationError as error:
        # Pydantic's own message would quote the password.
        raise SettingsError(describe(error.errors()[0], kafka)) from None


def _read_model_files(
    document: dict[str, Any], folder: Path, on_read: Callable[[Path], None]
) -> dict[int | str, Path]:
    """Replace each path in `models` with its content, and return the paths by index."""
    if not isinstance(entries := document.get("models"), list):
        return {}
    try:
        expanded = model_files.expand(entries, folder, on_read)
    except ValueError as error:
        raise SettingsError(str(error)) from None
    document["models"] = [entry for entry, _ in expanded]
    return {index: path for index, (_, path) in enumerate(expanded) if path}


def _validate(
    document: dict[str, Any], origin: str, files: dict[int | str, Path], folder: Path
) -> Settings:
    # A heading whose lines are all commented out reads as null.
    present = {key: value for key, value in document.items() if value is not None}
    try:
        settings = Settings.model_validate(present)
    except ValidationError as error:
        problems = (
            f"\n  {describe(each, present)}{_hint(each)}{_source(each, files)}"
            for each in error.errors()
        )
        raise SettingsError(f"Bad settings in {origin}:{''.join(problems)}") from None
    try:
        for index, model in enumerate(settings.models):
            _locate_adapters(model, index, files[index].parent if index in files else folder)
    except ValueError as error:
        raise SettingsError(f"Bad settings in {origin}:\n  {error}.") from None
    return settings


def _locate_adapters(model: ModelSettings, index: int, beside: Path) -> None:
    for name, given in model.adapters.items() if model.reads_weights else ():
        try:
            model.adapters[name] = adapters.locate(given, beside)
        except (ValueError, RuntimeError) as error:
            raise ValueError(f"models[{index}].adapters.{name}: {error}") from None


def _hint(error: ErrorDetails) -> str:
    """Suggest quotes. The number can't be converted: YAML has already read `1.10` as 1.1."""
    is_number = error["type"] == "string_type" and isinstance(error["input"], int | float)
    return " Put quotes around it." if is_number else ""


def _source(error: ErrorDetails, files: dict[int | str, Path]) -> str:
    match error["loc"]:
        case ("models", index, *_) if index in files:
            return f" That model is read from {files[index]}."
    return ""


def _read(path: Path) -> dict[str, Any]:
    try:
        document = read_yaml(path, "the settings") or {}
    except YamlFileError as error:
        raise SettingsError(str(error)) from None
    if not isinstance(document, dict):
        raise SettingsError(f"{path} must hold keys and values, such as `models:`.")
    if rayllm.is_rayllm(document):
        raise SettingsError(
            f"{path} is a RayLLM model file. Name it in a settings file: `models: [{path.name}]`."
        )
    return document


def _override(document: dict[str, Any], name: str, value: str) -> None:
    steps = name.removeprefix("QS_").lower().split("__")
    # QS_URL, QS_API_KEY and what Kubernetes makes of a service called "qs" are not settings.
    if not name.startswith("QS_") or (len(steps) == 1 and steps[0] not in Settings.model_fields):
        return
    try:
        node: Any = document
        for step in steps[:-1]:
            key = _key(node, step)
            node[key] = _editable_copy(step, node.get(key) if isinstance(node, dict) else node[key])
            node = node[key]
        node[_key(node, steps[-1])] = _parse_variable(name, value, set(_types_at(Settings, steps)))
    except YamlFileError as error:
        raise SettingsError(str(error)) from None
    except (LookupError, TypeError, ValueError):
        raise SettingsError(f"{name} does not match any setting.") from None


def _parse_variable(name: str, value: str, types: set[Any]) -> Any:
    """Parse lists, mappings and vLLM arguments as YAML. The schema converts all other text."""
    is_collection = value.lstrip().startswith(("[", "{"))
    is_word = Any in types and re.fullmatch(r"-?[\w.][\w.+-]*\s*", value)
    if types & {str, SecretStr} or not (is_collection or is_word):
        return value
    try:
        return parse_yaml(os.fsencode(value), f"The value of {name}")
    except YamlFileError:
        if Any in types:  # Such as a chat template.
            return value
        raise


def _types_at(annotation: Any, steps: list[str]) -> Iterator[Any]:
    """The types that the schema allows at the path `steps` below `annotation`."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Annotated, Union, UnionType):
        for each in arguments[:1] if origin is Annotated else arguments:
            yield from _types_at(each, steps)
    elif not steps or annotation is Any:
        yield origin or annotation
    elif origin in (list, dict):
        yield from _types_at(arguments[-1], steps[1:])
    elif isinstance(annotation, type(BaseModel)) and steps[0] in annotation.model_fields:
        yield from _types_at(annotation.model_fields[steps[0]].annotation, steps[1:])


def _editable_copy(step: str, value: Any) -> Any:
    """Expand a shorthand so that its keys can be overridden. Copy, as YAML aliases share values."""
    if value is None:
        return {}
    if step in _SHORTHANDS and isinstance(value, str | int):
        return dict.fromkeys(_SHORTHANDS[step], value)
    return copy.copy(value)


def _key(node: Any, step: str) -> Any:
    if isinstance(node, list):
        return int(step)
    return next((key for key in node if str(key).lower().replace("-", "_") == step), step)
