"""The settings of the file store."""

import re
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, SecretStr, model_validator

from queue_service.base.validation import Document
from queue_service.settings import object_store

_PATH = r"(/(?!\.\.?(/|$))[^/?#\x00-\x1f]+)"
_URL = re.compile(rf"(s3|gs|az)://[A-Za-z0-9._-]+{_PATH}*|file://{_PATH}+")
_ENDPOINT = re.compile(r"https?://(\[[0-9A-Fa-f:]+\]|[\w.-]+)(:\d{1,5})?(/[\w./-]*)?", re.ASCII)


def _check_url(url: str) -> str:
    """The URL is stored with each file, so it must not contain a secret."""
    if not _URL.fullmatch(url := url.strip().removesuffix("/")):
        raise ValueError(
            "must be s3://BUCKET/PATH, gs://BUCKET/PATH, az://CONTAINER/PATH or file:///FOLDER. "
            "An endpoint and keys go in files.options"
        )
    return url


def _as_text(value: Any) -> Any:
    if isinstance(value, bool | int):
        return str(value).lower()
    # A secret that was read from a file often ends in a newline.
    return value.strip() if isinstance(value, str) else value


class FileSettings(Document):
    """Where the content of uploaded files and batch results is stored."""

    url: Annotated[str, AfterValidator(_check_url)] | None = None
    """An object store: `s3://BUCKET/PATH`, `gs://BUCKET/PATH`, `az://CONTAINER/PATH` or
    `file:///FOLDER`. If unset, content is stored in Postgres."""
    options: dict[
        Annotated[str, AfterValidator(str.lower)], Annotated[SecretStr, BeforeValidator(_as_text)]
    ] = Field(default_factory=dict)
    """obstore's options for the store and its HTTP client, such as `region`. Treated as secrets."""

    @property
    def revealed_options(self) -> dict[str, str]:
        return {name: value.get_secret_value() for name, value in self.options.items()}

    @model_validator(mode="after")
    def _check_options(self) -> Self:
        options = self.revealed_options
        if self.url is None or self.url.startswith("file:"):
            if options:
                raise ValueError("options need a url that starts with s3://, gs:// or az://")
            return self
        if not all(map(_ENDPOINT.fullmatch, object_store.endpoints(options))):
            raise ValueError("an endpoint must be a URL such as https://s3.example.com:9000")
        try:
            object_store.open_client(self.url, options)
        except Exception as error:
            raise ValueError(object_store.cause_of(error, options)) from None
        return self
