"""Read the settings file, lay the environment over it, and say clearly what is wrong."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from queue_service.settings.service import Settings
from queue_service.validation import describe
from queue_service.yaml_files import YamlFileError, read_yaml


class SettingsError(ValueError):
    """The settings can't be used. The message names each fault."""


def load_settings(path: Path | None, environ: Mapping[str, str] = os.environ) -> Settings:
    """The settings in `path`, or the defaults, with the `QS_…` overrides."""
    document = {} if path is None else _read(path)
    for name, value in sorted(environ.items()):
        _override(document, name, value)
    return parse_settings(document, origin=str(path or "the environment"))


def parse_settings(document: Mapping[str, Any], origin: str = "the given values") -> Settings:
    # A heading whose lines are all commented out reads as null.
    present = {key: value for key, value in document.items() if value is not None}
    try:
        return Settings.model_validate(present)
    except ValidationError as error:
        faults = "".join(f"\n  {describe(fault, present)}" for fault in error.errors())
        raise SettingsError(f"Bad settings in {origin}:{faults}") from None


def _read(path: Path) -> dict[str, Any]:
    try:
        document = read_yaml(path, "the settings") or {}
    except YamlFileError as error:
        raise SettingsError(str(error)) from None
    if not isinstance(document, dict):
        raise SettingsError(f"{path} must hold keys and values, such as `models:`.")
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
            if isinstance(node, dict) and node.get(key) is None:
                node[key] = {}
            node = node[key]
        # The schema converts text to a field's type. Lists and engine arguments have none.
        typed = value.startswith(("[", "{")) or "args" in steps
        node[_key(node, steps[-1])] = yaml.safe_load(value) if typed else value
    except (LookupError, TypeError, ValueError):
        raise SettingsError(f"{name} names no place in the settings.") from None
    except yaml.YAMLError:
        raise SettingsError(f"The value of {name} is not valid YAML or JSON.") from None


def _key(node: Any, step: str) -> Any:
    if isinstance(node, list):
        return int(step)
    return next((key for key in node if str(key).lower().replace("-", "_") == step), step)
