"""Where the content of files is kept."""

from queue_service.validation import Document


class FileSettings(Document):
    url: str | None = None
