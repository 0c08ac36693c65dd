"""Read the settings file, lay the environment over it, and say clearly what is wrong."""

import copy
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic import BaseModel, SecretStr, ValidationError
from pydantic_core import ErrorDetails

from queue_service.base.validation import describe
from queue_service.base.yaml_files import YamlFileError, parse_yaml, read_yaml
from queue_service.settings import model_files, rayllm
from queue_service.settings.service import Settings

_SHORTHANDS = {"engine": ["type"], "accelerator": ["type"], "replicas": ["min", "max"]}
"""The keys that a bare value stands for, as in `replicas: 2`."""


class SettingsError(ValueError):
    """The settings can't be used. The message names each fault."""


def load_settings(path: Path | None, environ: Mapping[str, str] = os.environ) -> Settings:
    """The settings in `path`, or the defaults, with the `QS_…` overrides."""
    document = {} if path is None else _read(path)
    # QS_MODELS may name files, and QS_MODELS__0__… may change what a file says.
    within_models = sorted(name for name in environ if name.upper().startswith("QS_MODELS__"))
    for name in sorted(environ.keys() - within_models):
        _override(document, name, environ[name])
    files = _read_model_files(document, path.parent if path else Path())
    for name in within_models:
        _override(document, name, environ[name])
    return _validate(document, str(path or "the environment"), files)


def parse_settings(document: Mapping[str, Any], origin: str = "the given values") -> Settings:
    document = dict(document)
    return _validate(document, origin, _read_model_files(document, Path()))


def _read_model_files(document: dict[str, Any], folder: Path) -> dict[int | str, Path]:
    """Put their content in the place of their paths. Returns the paths, by place."""
    if not isinstance(entries := document.get("models"), list):
        return {}
    try:
        expanded = model_files.expand(entries, folder)
    except ValueError as error:
        raise SettingsError(str(error)) from None
    document["models"] = [entry for entry, _ in expanded]
    return {place: path for place, (_, path) in enumerate(expanded) if path}


def _validate(document: dict[str, Any], origin: str, files: dict[int | str, Path]) -> Settings:
    # A heading whose lines are all commented out reads as null.
    present = {key: value for key, value in document.items() if value is not None}
    try:
        return Settings.model_validate(present)
    except ValidationError as error:
        faults = (
            f"\n  {describe(each, present)}{_hint(each)}{_source(each, files)}"
            for each in error.errors()
        )
        raise SettingsError(f"Bad settings in {origin}:{''.join(faults)}") from None


def _hint(fault: ErrorDetails) -> str:
    """Not converted, since YAML has already made 1.1 of `1.10`."""
    is_bare = fault["type"] == "string_type" and isinstance(fault["input"], int | float)
    return " Put quotes around it." if is_bare else ""


def _source(fault: ErrorDetails, files: dict[int | str, Path]) -> str:
    match fault["loc"]:
        case ("models", place, *_) if place in files:
            return f" That model is read from {files[place]}."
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
            node[key] = _opened(step, node.get(key) if isinstance(node, dict) else node[key])
            node = node[key]
        node[_key(node, steps[-1])] = _parse_variable(name, value, set(_types_at(Settings, steps)))
    except YamlFileError as error:
        raise SettingsError(str(error)) from None
    except (LookupError, TypeError, ValueError):
        raise SettingsError(f"{name} names no place in the settings.") from None


def _parse_variable(name: str, value: str, types: set[Any]) -> Any:
    """Only a list, a mapping or an argument of vLLM is YAML. The schema converts all other text."""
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
    """The types that the schema allows at a place below `annotation`."""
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


def _opened(step: str, value: Any) -> Any:
    """A value with room for an override. It is a copy, since YAML's aliases share one object."""
    if value is None:
        return {}
    if step in _SHORTHANDS and isinstance(value, str | int):
        return dict.fromkeys(_SHORTHANDS[step], value)
    return copy.copy(value)


def _key(node: Any, step: str) -> Any:
    if isinstance(node, list):
        return int(step)
    return next((key for key in node if str(key).lower().replace("-", "_") == step), step)
