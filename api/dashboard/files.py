"""The dashboard's static files, read once and kept in memory."""

import hashlib
from functools import cache
from importlib.resources import files
from importlib.resources.abc import Traversable
from typing import NamedTuple

# Not `mimetypes`: it depends on the host, and a browser refuses a module with the wrong type.
_MEDIA_TYPES = {
    "css": "text/css",
    "html": "text/html",
    "js": "text/javascript",
    "svg": "image/svg+xml",
}
_SWAGGER_UI = ("swagger-ui-bundle.js", "swagger-ui.css")


class Asset(NamedTuple):
    """A static file, ready to send."""

    content: bytes
    media_type: str
    etag: str
    """A hash of the content: two builds of an image can give a file the same time and size."""


@cache
def assets() -> dict[str, Asset]:
    """All files by name, so that no path from a caller ever reaches the file system."""
    own = (files(__package__) / "assets").iterdir()
    swagger_ui = (files("fastapi_offline") / "static" / name for name in _SWAGGER_UI)
    return {file.name: _read(file) for file in (*own, *swagger_ui) if _kind(file) in _MEDIA_TYPES}


def _kind(file: Traversable) -> str:
    return file.name.rpartition(".")[2]


def _read(file: Traversable) -> Asset:
    content = file.read_bytes()
    digest = hashlib.sha256(content).hexdigest()[:32]
    return Asset(content, _MEDIA_TYPES[_kind(file)], f'"{digest}"')
