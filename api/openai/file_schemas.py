"""The queries, forms and replies of the routes under /v1/files."""

import re
from typing import Any, Literal

from pydantic import BaseModel, Field

from queue_service.api.http.schemas import KnownParameters
from queue_service.base import wording
from queue_service.ledger.files.files import ID_PATTERN, File
from queue_service.protocol.envelope import RefusedError

MAX_PAGE_FILES = 10_000
PURPOSES = ("assistants", "batch", "evals", "fine-tune", "user_data", "vision")
SHORTEST_SECONDS, LONGEST_SECONDS = 3600, 30 * 86_400
ANCHOR, SECONDS = "expires_after[anchor]", "expires_after[seconds]"

_FIELDS = {
    "file": {"type": "string", "format": "binary"},
    "purpose": {"type": "string", "enum": PURPOSES},
    ANCHOR: {"type": "string", "enum": ["created_at"]},
    SECONDS: {"type": "integer", "minimum": SHORTEST_SECONDS, "maximum": LONGEST_SECONDS},
}
_FORM = {
    "type": "object",
    "properties": _FIELDS,
    "required": ["file", "purpose"],
    "additionalProperties": False,
}
UPLOAD = {"requestBody": {"required": True, "content": {"multipart/form-data": {"schema": _FORM}}}}


class FileQuery(KnownParameters):
    """The query of `GET /v1/files`."""

    after: str | None = Field(
        None,
        pattern=ID_PATTERN,
        description="The `last_id` of the previous page, even if that file is deleted.",
    )
    limit: int = Field(
        MAX_PAGE_FILES, ge=1, le=MAX_PAGE_FILES, description="The most files in a page."
    )
    order: Literal["asc", "desc"] = Field("desc", description="`desc` is newest first.")
    purpose: str | None = Field(
        None, pattern=r"^[a-z_-]{1,64}$", description="Only files with this purpose."
    )


class FileObject(BaseModel):
    """A file, in OpenAI's format. Times are Unix seconds."""

    id: str
    object: Literal["file"]
    bytes: int
    created_at: int
    expires_at: int
    filename: str
    purpose: str
    status: Literal["processed"]
    status_details: None


class FilePage(BaseModel):
    """A page of files."""

    object: Literal["list"]
    data: list[FileObject]
    first_id: str | None
    last_id: str | None
    has_more: bool


class FileDeletion(BaseModel):
    """Confirms that a file was deleted."""

    id: str
    object: Literal["file"] = "file"
    deleted: Literal[True] = True


def file_object(file: File) -> dict[str, Any]:
    return {
        "id": file.id,
        "object": "file",
        "bytes": file.size,
        "created_at": int(file.created_at.timestamp()),
        "expires_at": int(file.expires_at.timestamp()),
        "filename": file.filename,
        "purpose": file.purpose,
        "status": "processed",
        "status_details": None,
    }


def check_field(name: str, value: str) -> None:
    if name not in _FIELDS:
        message = wording.unknown("field", name, _FIELDS)
    elif name == "purpose" and value not in PURPOSES:
        message = wording.unknown("purpose", value, PURPOSES)
    elif name == ANCHOR and value != "created_at":
        message = f"{ANCHOR}: Must be 'created_at'."
    elif name == SECONDS and not _is_lifetime(value):
        message = f"{SECONDS}: Must be a whole number from {SHORTEST_SECONDS} to {LONGEST_SECONDS}."
    else:
        return
    raise RefusedError("invalid_request", message, param=name[: wording.MAX_QUOTED])


def check_complete(fields: dict[str, str]) -> None:
    for name in ("purpose", SECONDS) if ANCHOR in fields else ("purpose",):
        if name not in fields:
            raise RefusedError("invalid_request", f"{name}: Field required.", param=name)


def _is_lifetime(text: str) -> bool:
    is_number = re.fullmatch(r"[0-9]{1,9}", text) is not None
    return is_number and SHORTEST_SECONDS <= int(text) <= LONGEST_SECONDS
