"""The failure of a whole job, and of a single row."""

from typing import NamedTuple

from queue_service.sdk.errors import QueueServiceError


class JobError(QueueServiceError):
    """A job can't continue. The message says why, and what to do."""


class RowFailure(NamedTuple):
    """The error code and message of a row that has no answer."""

    code: str
    message: str
