"""Validate a batch's file. These errors fail the whole batch, not just one request."""

from typing import Any, NamedTuple, cast

from pydantic import TypeAdapter, ValidationError

from queue_service.acceptance.rules import choose_model
from queue_service.base import strict_json, wording
from queue_service.ledger.batches.batches import ANY_ENDPOINT
from queue_service.protocol import bodies
from queue_service.protocol.envelope import Label, RefusedError, check_size, is_meant_as_request
from queue_service.protocol.limits import MAX_REQUEST_BYTES
from queue_service.settings import Settings

MAX_ERRORS = 100

_LABEL: TypeAdapter[str] = TypeAdapter(Label)
_EXAMPLE = '{"custom_id": "1", "method": "POST", "url": "/v1/chat/completions", "body": {…}}'


class FileError(NamedTuple):
    """An error in a batch's file. `line` is None if it concerns the whole file."""

    line: int | None
    code: str
    message: str
    param: str | None = None


class Line(NamedTuple):
    """A valid line of a batch's file."""

    custom_id: str | None
    body: dict[str, Any]


class LineValidator:
    """Validates the lines of one file, and collects the models that they name."""

    def __init__(
        self, endpoint: str, settings: Settings, tenant: str, *, has_passed: bool = False
    ) -> None:
        """A file that `has_passed` must pass again, even if one of its models is gone by now."""
        self.models: set[str] = set()
        """The names under which the lines are listed: of models, and of adapters."""
        self._has_passed = has_passed
        self._endpoint = endpoint
        self._settings = settings
        self._tenant = tenant
        self._asked: set[str | None] = set()

    def check(self, data: bytes | None) -> Line:
        """Parse a line, or raise `RefusedError`."""
        check_size(MAX_REQUEST_BYTES + 1 if data is None else len(data))
        document = _parse(data or b"")
        is_flat = "prompt" in document or "messages" in document
        body = document if is_flat else _body_of(document)
        self._check_url(bodies.CHAT if is_flat else document.get("url", bodies.CHAT))
        custom_id = document.get("custom_id")
        if not (_is_label(custom_id) or (is_flat and custom_id is None)):
            message = "The line needs a `custom_id`: a string of 1 to 512 characters, without NUL."
            raise RefusedError("invalid_request", message, param="custom_id")
        self._check_model(body.get("model"), "model" if is_flat else "body.model")
        return Line(custom_id, body)

    def _check_url(self, url: object) -> None:
        if not isinstance(url, str):
            raise RefusedError("invalid_request", "`url` must be a string.", param="url")
        if bodies.endpoint_of(self._endpoint) in (ANY_ENDPOINT, bodies.endpoint_of(url)):
            return
        message = f"The line's url is {wording.quoted(url)}, and the batch's is {self._endpoint}."
        raise RefusedError("url_mismatch", message, param="url")

    def _check_model(self, asked: object, param: str) -> None:
        if not (asked is None or isinstance(asked, str)):
            raise RefusedError("invalid_request", "`model` must be a string.", param=param)
        if asked not in self._asked:
            try:
                self.models.add(choose_model(asked, self._tenant, self._settings).name)
            except RefusedError as refusal:
                if not self._has_passed:
                    raise RefusedError(refusal.code, str(refusal), param=param) from None
            self._asked.add(asked)


def _parse(data: bytes) -> dict[str, Any]:
    try:
        document = strict_json.loads(data)
    except strict_json.NotJsonError as error:
        message = str(error).replace("line 1, ", "")
        if data in (b"[", b"{"):
            message += " A batch file has one whole JSON object on each line."
        raise RefusedError("invalid_json_line", message) from None
    if not is_meant_as_request(document):
        raise RefusedError("invalid_request", f"The line is not a request. Expected: {_EXAMPLE}.")
    return cast(dict[str, Any], document)


def _body_of(document: dict[str, Any]) -> dict[str, Any]:
    if document.get("method", "POST") != "POST":
        raise RefusedError("invalid_request", '`method` must be "POST".', param="method")
    if not isinstance(body := document.get("body"), dict):
        message = f"The line needs an object as its `body`, as in {_EXAMPLE}."
        raise RefusedError("invalid_request", message, param="body")
    return body


def _is_label(value: object) -> bool:
    try:
        return bool(_LABEL.validate_python(value, strict=True))
    except ValidationError:
        return False
