"""What stops a job, and what stops one of its rows."""

from typing import NamedTuple


class JobError(Exception):
    """A job can't go on. The message says why, and what to do."""


class Fault(NamedTuple):
    """Why a row has no answer."""

    code: str
    message: str
