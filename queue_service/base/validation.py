"""A base for documents that people write, whose errors name the field and the way to mend it."""

from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import ErrorDetails

from queue_service.base import wording


class Document(BaseModel):
    """Refuses a key that it doesn't know, and suggests the nearest one."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)
    key_kind: ClassVar[str] = "key"

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: Any) -> Any:
        if isinstance(data, dict):
            for key in data:
                if key not in cls.__pydantic_fields__:
                    # To YAML, `{password:x}` is a key with no value, which must not be shown.
                    name, colon, _ = str(key).partition(":")
                    if colon and data[key] is None and name in cls.__pydantic_fields__:
                        raise ValueError(f"{name} needs a space after its colon")
                    raise ValueError(wording.unknown(cls.key_kind, key, cls.model_fields))
        return data


def main_fault(error: ValidationError) -> ErrorDetails:
    """The one to tell. Each member of a union complains, and only one is what the sender meant.

    That is one whose type fits, or else the one that got furthest into the value.
    """

    def progress(fault: ErrorDetails) -> tuple[bool, int, list[int]]:
        places = [step for step in fault["loc"] if isinstance(step, int)]
        return not fault["type"].endswith("_type"), len(fault["loc"]), places

    return max(error.errors(include_url=False), key=progress)


def locate(error: ErrorDetails, document: Any) -> str:
    """Where an error lies, without the names of union members that pydantic adds."""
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
    """One sentence on a validation error. It never repeats the value, which may be a secret."""
    message = error["msg"].removeprefix("Value error, ").rstrip(".")
    message += "" if message.endswith("?") else "."
    place = locate(error, document)
    return f"{place}: {message}" if place else message
