"""Find what a node has installed. This module is sent to the node, so it uses only the stdlib."""

import os
import shutil
import sys
from importlib import metadata, util
from pathlib import Path

Need = tuple[str, str]
"""A kind, which is `package`, `module`, `program` or `path`, and a name."""


def find_all(needs: list[Need]) -> dict[Need, str | None]:
    """Map each need to its package version or its location, or to None if it is missing."""
    return {need: _find(*need) for need in needs}


def _find(kind: str, name: str) -> str | None:
    if kind == "program":
        return shutil.which(name, path=Path(sys.executable).parent) or shutil.which(name)
    if kind == "path":
        return name if os.access(os.path.expanduser(name), os.R_OK) else None  # noqa: PTH111
    if util.find_spec(name) is None:
        return None
    try:
        return metadata.version(name) if kind == "package" else name
    except metadata.PackageNotFoundError:
        return None
