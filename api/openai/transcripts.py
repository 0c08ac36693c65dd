"""A request's text for OpenAI's streams, which can't take any of it back."""

from queue_service.api.streaming.following import Done, Event, Reset, Text
from queue_service.protocol.status import Status
from queue_service.sdk import streaming
from queue_service.sdk.streaming import Transcript


def new_text(transcript: Transcript, event: Event) -> str:
    """Raises `StreamResetError` if an answer that started over does not repeat the text so far."""
    match event:
        case Text(text):
            return transcript.add(streaming.Event("delta", text))
        case Reset():
            return transcript.add(streaming.Event("reset"))
        case Done(status) if status["status"] == "succeeded":
            return transcript.add(streaming.Event("done", status=Status.model_validate(status)))
    return ""
