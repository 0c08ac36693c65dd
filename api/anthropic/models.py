"""Models, in Anthropic's format."""

from queue_service.protocol.body_fields import Object


def info(name: str) -> Object:
    unknown = {"created_at": "1970-01-01T00:00:00Z", "lifecycle": "active"}
    return {"id": name, "type": "model", "display_name": name} | unknown


def page(names: list[str]) -> Object:
    first, last = (names[0], names[-1]) if names else (None, None)
    return {"data": list(map(info, names)), "first_id": first, "last_id": last, "has_more": False}
