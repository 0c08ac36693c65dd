"""Verify a webhook in the application that receives it."""

from collections.abc import Iterable
from typing import Any, Protocol

from standardwebhooks import Webhook
from standardwebhooks.webhooks import EmptyWebhookSecretError, WebhookVerificationError

from queue_service.sdk.errors import InvalidWebhookError


class Headers(Protocol):
    """A dict, or the headers of any web framework."""

    def items(self) -> Iterable[tuple[str, Any]]: ...


def verify_webhook(body: bytes | str, headers: Headers, secret: str) -> dict[str, Any]:
    """Return the event of a genuine delivery, or raise `InvalidWebhookError`.

    `body` must be the raw body, not JSON that was parsed and written again. The same event can
    come twice, with the same `id`.
    """
    try:
        verifier = Webhook(secret.strip())
    except (ValueError, EmptyWebhookSecretError):
        raise ValueError("The secret must be whsec_ and base64, as the service gives it.") from None
    try:
        event: dict[str, Any] = verifier.verify(body, dict(headers.items()))
    except (WebhookVerificationError, ValueError) as error:
        raise InvalidWebhookError(
            f"The webhook can't be trusted: {error}. Check that the body is the raw one, that "
            "the secret is this tenant's, and that the clock is right."
        ) from None
    return event
