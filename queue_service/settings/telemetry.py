"""How the service logs, and where its traces go."""

from queue_service.validation import Document


class LogSettings(Document):
    pass


class TraceSettings(Document):
    pass
