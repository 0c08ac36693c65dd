"""Topics that other systems write, and the topics that take their answers."""

import re
from collections.abc import Collection, Sequence
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator

from queue_service.base import wording
from queue_service.base.validation import Document
from queue_service.settings.models import Name

DEFAULT_TENANT = "default"
MAX_SOURCES = 100
VARIABLES = frozenset(("value", "key", "headers", "topic", "partition", "offset", "timestamp"))


def _check_topic(name: str) -> str:
    if name in (".", "..") or not re.fullmatch(r"[A-Za-z0-9._-]{1,249}", name):
        raise ValueError("must be the name of one topic: up to 249 of A-Z, a-z, 0-9, ., _ and -")
    if name in ("__consumer_offsets", "__transaction_state", "__share_group_state"):
        raise ValueError("is one of Kafka's own topics")
    return name


def _check_template(document: Any) -> Any:
    # Imported here, so that Jinja loads only if there is a template.
    from queue_service.templates import Template

    if unknown := sorted(Template(document).names - VARIABLES):
        hint = f'A field of the record is written value["{wording.quoted(unknown[0])[1:-1]}"].'
        raise ValueError(f"{wording.unknown('name', unknown[0], VARIABLES)} {hint}")
    return document


Topic = Annotated[str, AfterValidator(_check_topic)]


class SourceSettings(Document):
    """A Kafka topic that another system writes. Each record becomes a request."""

    topic: Topic
    """The topic to read. The service never creates it or changes its configuration."""
    tenant: Name = DEFAULT_TENANT
    """The tenant that owns the requests. A record can't choose another."""
    start: Literal["latest", "earliest"] = "latest"
    """Where to begin, the first time that the source is seen. `earliest` also runs existing
    records."""
    template: Annotated[dict[Any, Any], BeforeValidator(_check_template)] | None = None
    """A template that turns a record into a request. Without one, records must be envelopes."""
    results_topic: Topic | None = None
    """The topic for the results, in place of `qs.results`. Sources may share one."""

    @property
    def model(self) -> str | None:
        """The model that the template names, unless that depends on the record."""
        template = self.template or {}
        body = template.get("body")
        model = (body if isinstance(body, dict) else template).get("model")
        return model if isinstance(model, str) and "{" not in model else None


def check_sources(
    sources: Sequence[SourceSettings], own_topics: Collection[str], models: Collection[str]
) -> None:
    """Raise `ValueError` if a source conflicts with the other settings."""
    for index, source in enumerate(sources):
        error = _topic_error(source, sources[:index], own_topics) or _chain_error(source, sources)
        if error := error or _model_error(source, models):
            raise ValueError(f"sources[{index}].{error}")


def _topic_error(
    source: SourceSettings, earlier: Sequence[SourceSettings], own_topics: Collection[str]
) -> str | None:
    for field, topic in (("topic", source.topic), ("results_topic", source.results_topic)):
        if topic in own_topics:
            return f"{field}: {topic} is one of the service's own topics. Name another."
    if any(other.topic == source.topic for other in earlier):
        return f"topic: {source.topic} is listed twice. A topic can be only one source."
    return None


def _chain_error(source: SourceSettings, sources: Sequence[SourceSettings]) -> str | None:
    onward = {other.topic: other.results_topic for other in sources}
    path = [source.topic]
    while (following := onward.get(path[-1])) and following not in path:
        path.append(following)
    if following == source.topic:
        loop = " -> ".join([*path, following])
        return f"results_topic: {loop} is a loop, so every result would be submitted again."
    if source.template is None and source.topic in onward.values():
        return f"template: is needed, since {source.topic} holds results, not requests."
    return None


def _model_error(source: SourceSettings, models: Collection[str]) -> str | None:
    # An operator's settings may name no models, and `dev` adds its own.
    if models and source.model is not None and source.model not in models:
        return f"template: {wording.unknown('model', source.model, models)}"
    return None
