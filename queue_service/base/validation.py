"""A pydantic base model for documents that people write, and readable validation errors."""

from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import ErrorDetails

from queue_service.base import wording


class Document(BaseModel):
    """A model that refuses unknown keys, and suggests the closest known one."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)
    key_kind: ClassVar[str] = "key"

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: Any) -> Any:
        if isinstance(data, dict):
            for key in data:
                if key not in cls.__pydantic_fields__:
                    # YAML reads `{password:x}` as a key with no value. Don't echo it: it is secret.
                    name, colon, _ = str(key).partition(":")
                    if colon and data[key] is None and name in cls.__pydantic_fields__:
                        raise ValueError(f"{name} needs a space after its colon")
                    raise ValueError(wording.unknown(cls.key_kind, key, cls.model_fields))
        return data


def most_relevant_error(error: ValidationError) -> ErrorDetails:
    """Pick the error to report. Every member of a union fails, but the sender meant only one.

    That is the member whose type fits, or else the one that got furthest into the value.
    """

    def progress(detail: ErrorDetails) -> tuple[bool, int, list[int]]:
        places = [step for step in detail["loc"] if isinstance(step, int)]
        return not detail["type"].endswith("_type"), len(detail["loc"]), places

    return max(error.errors(include_url=False), key=progress)


def locate(error: ErrorDetails, document: Any) -> str:
    """The path of an error in the document, without the union members that pydantic adds."""
    steps: list[str | int] = []
    for step in error["loc"]:
        in_object = isinstance(document, dict) and step in document
        if in_object or (isinstance(document, list) and isinstance(step, int)):
            steps.append(step)
            document = document[step]
    if error["type"] == "missing":
        steps += error["loc"][-1:]
    return wording.path(steps)


def describe(error: ErrorDetails, document: Any) -> str:
    """A validation error as one sentence. It never repeats the value, which may be a secret."""
    message = error["msg"].removeprefix("Value error, ").rstrip(".")
    message += "" if message.endswith("?") else "."
    place = locate(error, document)
    return f"{place}: {message}" if place else message
