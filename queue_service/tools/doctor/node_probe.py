"""What one node has. This is sent to the node whole, and so imports only the standard library."""

import os
import shutil
import sys
from importlib import metadata, util
from pathlib import Path

Need = tuple[str, str]
"""A kind, which is `package`, `module`, `program` or `path`, and a name."""


def look(needs: list[Need]) -> dict[Need, str | None]:
    """A package's version, or where another thing is. None for what is missing."""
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
