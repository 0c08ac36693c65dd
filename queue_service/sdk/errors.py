"""The SDK's exceptions, grouped by what the caller can do next."""

from queue_service.protocol.failures import BUDGET_SPENT, RATE_LIMITED
from queue_service.protocol.status import Status


class QueueServiceError(Exception):
    """The base of the SDK's errors."""

    def __reduce__(self) -> tuple[object, ...]:
        # Make errors picklable across processes, whatever their constructors take.
        return _rebuild, (type(self), self.args), self.__dict__

    def add_advice(self, advice: str) -> None:
        """Add a sentence to the message, for a caller that knows how to go on."""
        self.args = (f"{self} {advice}",)


def _rebuild(kind: type[QueueServiceError], args: tuple[object, ...]) -> QueueServiceError:
    error = kind.__new__(kind)
    error.args = args
    return error


class APIError(QueueServiceError):
    """The service refused a call."""

    def __init__(
        self, message: str, *, status_code: int, code: str, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status_code = status_code
        self.code = code
        self.param = param


class InvalidRequestError(APIError):
    """The request is invalid. Fix what the message names, and submit again."""


class AuthenticationError(APIError):
    """The API key is missing, unknown, expired or revoked."""


class PermissionDeniedError(APIError):
    """The API key is valid, but the call needs an admin key."""


class NotFoundError(APIError):
    """There is no such request or model."""


class ConflictError(APIError):
    """The idempotency key is taken, or the request is not in a state for this. See `code`."""


class QueueFullError(APIError):
    """The tenant stayed at its limit of unfinished requests. Submit again when some have ended."""


class RateLimitError(APIError):
    """The tenant is over its rate limit. Submit again in `retry_after` seconds."""

    def __init__(self, message: str, *, retry_after: float) -> None:
        super().__init__(message, status_code=429, code=RATE_LIMITED)
        self.retry_after = retry_after


class BudgetSpentError(APIError):
    """The tenant has spent its budget. The message says until when."""


class UnavailableError(QueueServiceError):
    """The service could not be reached before the retries ran out.

    A submit may have succeeded anyway. Repeat it with this error's `idempotency_key`, so that it
    can't run twice.
    """

    idempotency_key: str | None = None


class RequestFailedError(QueueServiceError):
    """The request ended without an answer. `status` has its state and error."""

    def __init__(self, status: Status) -> None:
        cause = f" ({status.error.code}): {status.error.message}" if status.error else "."
        super().__init__(f"Request {status.id} {status.status}{cause}")
        self.status = status


class WaitTimeoutError(QueueServiceError, TimeoutError):
    """The wait timed out, but the request continues. Wait again, here or in another process."""

    request_id: str | None = None
    """The request that `run`, `wait` or `result` waited for."""


class StreamResetError(QueueServiceError):
    """The answer started over and differs from the text so far. Read it again from the start."""


class InvalidWebhookError(QueueServiceError, ValueError):
    """A delivery is not from the service, was changed, or is too old. Ignore it."""


_BY_STATUS = {
    401: AuthenticationError,
    403: PermissionDeniedError,
    404: NotFoundError,
    409: ConflictError,
    429: QueueFullError,
} | dict.fromkeys((400, 413, 415), InvalidRequestError)


def api_error(status_code: int, message: str, code: str, param: str | None = None) -> APIError:
    kind = BudgetSpentError if code == BUDGET_SPENT else _BY_STATUS.get(status_code, APIError)
    return kind(message, status_code=status_code, code=code, param=param)
