"""Read the settings file, lay the environment over it, and say clearly what is wrong."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from queue_service import wording
from queue_service.settings.service import Settings
from queue_service.validation import describe

MAX_FILE_BYTES = 1 << 20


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


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, where YAML would let the last one win in silence."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                problem = f"the key {wording.quoted(key.value)} is given twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def _read(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise SettingsError(f"{path} is larger than 1 MiB, the limit for settings.")
        document = yaml.load(data, _Loader) or {}
    except OSError as error:
        raise SettingsError(f"Can't read the settings in {path}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        # Not str(error): that quotes the line, which may hold a password.
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise SettingsError(f"{path}{line} is not valid YAML: {error.problem}.") from None
    except yaml.YAMLError:
        raise SettingsError(f"{path} is not plain text in UTF-8. Save it as UTF-8.") from None
    except RecursionError:
        raise SettingsError(f"{path} is nested too deeply to be settings.") from None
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
