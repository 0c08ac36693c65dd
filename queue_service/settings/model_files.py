"""Load the entries of `models` that are paths to model files."""

import functools
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from queue_service.base import wording
from queue_service.base.yaml_files import read_yaml
from queue_service.settings import rayllm

_WHAT = "a model's settings"


def expand(
    entries: list[Any], folder: Path, on_read: Callable[[Path], None]
) -> list[tuple[Any, Path | None]]:
    """Return each enabled entry, with the file that it came from. Raises ValueError."""
    expanded: list[tuple[Any, Path | None]] = []
    for entry in entries:
        if not isinstance(entry, str):
            expanded.append((entry, None))
            continue
        on_read(path := _locate(entry, folder))
        if (model := _read(path)) is not None:
            expanded.append((model, path))
    return expanded


def _locate(entry: str, folder: Path) -> Path:
    return folder / (Path.home() / entry[2:] if entry.startswith("~/") else entry)


def _read(path: Path) -> dict[str, Any] | None:
    # RayLLM accepted duplicate keys, and one of its own model files has one.
    document = read_yaml(path, _WHAT, last_key_wins=True)
    if not isinstance(document, dict):
        raise ValueError(f"{path} must hold one model: keys such as `name:` or `engine_config:`.")
    if not rayllm.is_rayllm(document):
        return dict(read_yaml(path, _WHAT))
    try:
        entry, unused = rayllm.translate(document)
    except ValueError as error:
        raise ValueError(f"Bad settings in {path}:\n  {error}") from None
    if unused:
        _warn_once(f"Warning: in {path}, these keys have no effect here: {', '.join(unused)}.")
    return entry


@functools.lru_cache(maxsize=4096)
def _warn_once(message: str) -> None:
    # With no handler set up, as on the command line, logging prints this on standard error.
    logging.getLogger(__name__).warning(" ".join(wording.printable(message).split("\n")))
