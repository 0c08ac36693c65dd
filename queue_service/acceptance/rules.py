"""Validate an envelope against the settings, and turn it into a tenant's request."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import orjson

from queue_service.acceptance import endpoints
from queue_service.acceptance.engine_parameters import UNSUPPORTED_PARAMETER, find_unsupported
from queue_service.acceptance.schemas import check_schemas
from queue_service.base import wording
from queue_service.protocol import accounts, bodies, ids, scoring
from queue_service.protocol.envelope import (
    Envelope,
    Options,
    RefusedError,
    parse_envelope,
    salvage_options,
)
from queue_service.protocol.request import Request
from queue_service.protocol.responses.to_chat import to_chat
from queue_service.settings import ModelSettings, Settings
from queue_service.settings.models import Target

_MEDIA_KEYS = ("image_url", "audio_url", "video_url", "file_url")
_IN_A_RESPONSE = {
    "messages": "input",
    "verbosity": "text.verbosity",
    "reasoning_effort": "reasoning.effort",
}
_WINDOW_SECONDS = {"2h": 2 * 3600, "8h": 8 * 3600}


@dataclass(slots=True)
class Arrival:
    """What is known about a request from how it arrived, rather than from its content."""

    tenant: str
    at: datetime
    id: str
    """The id that it gets unless it has an idempotency key."""
    retry_of: str | None = None
    in_array: bool = False
    """Arrays are bulk work, scheduled in a separate flow from the tenant's single requests."""
    job: str | None = None
    source: str | None = None
    """The source topic, if another system wrote the request to Kafka."""
    batch_id: str | None = None
    keeps_order: bool = False
    trace: str | None = None
    key_id: str | None = None
    batch_metadata: dict[str, str] | None = None


def accept(document: Any, arrival: Arrival, settings: Settings) -> Request:
    """Validate a parsed JSON document and return its request, or raise `RefusedError`."""
    envelope = parse_envelope(document)
    options = envelope.options
    target = choose_model(envelope.body.get("model"), arrival.tenant, settings)
    check_webhook(options.webhook, settings)
    for_engine = to_chat(envelope.body) if envelope.url == bodies.RESPONSES else envelope.body
    _check_media(envelope.url, for_engine, settings)
    _check_support(envelope.url, for_engine, target, settings)
    check_schemas(envelope.url, envelope.body, for_engine)
    if envelope.url == bodies.EMBEDDINGS:
        _check_token_ids(envelope.body["input"], target, settings)
    is_background = _is_background(envelope, arrival)
    usual_webhook = settings.tenant(arrival.tenant).webhook if is_background else None
    return Request(
        **_identity(options, arrival, settings),
        fingerprint=fingerprint_of(envelope, arrival.retry_of),
        model=target.name,
        base_model=target.model if target.is_adapter else None,
        url=envelope.url,
        body=orjson.dumps(envelope.body | {"model": target.name}),
        priority=min(options.priority or 0, settings.max_priority(arrival.tenant)),
        expires_in=options.expires_in or (_window(envelope) if is_background else None),
        webhook=options.webhook or usual_webhook,
        retry_of=arrival.retry_of,
        is_background=is_background,
    )


def _is_background(envelope: Envelope, arrival: Arrival) -> bool:
    """Batch lines are never background responses: the batch has its own window and webhook."""
    return bool(envelope.body.get("background")) and arrival.batch_id is None


def _window(envelope: Envelope) -> int | None:
    options = envelope.body.get("background_options") or {}
    return _WINDOW_SECONDS.get(options.get("completion_window", ""))


def accept_as_failed(
    document: dict[str, Any], arrival: Arrival, settings: Settings, refusal: RefusedError
) -> Request:
    """Turn an invalid document into a failed request, for a sender that gets no direct reply."""
    options = salvage_options(document)
    webhook = None
    with suppress(RefusedError):
        check_webhook(options.webhook, settings)
        webhook = options.webhook
    return Request(
        **_identity(options, arrival, settings), fingerprint=b"", webhook=webhook, refusal=refusal
    )


def _identity(options: Options, arrival: Arrival, settings: Settings) -> dict[str, Any]:
    key, metadata = options.idempotency_key, options.metadata or {}
    if arrival.batch_metadata:
        metadata = arrival.batch_metadata | metadata
    return {
        "id": arrival.id if key is None else ids.from_key(arrival.tenant, key),
        "tenant": arrival.tenant,
        "created_at": arrival.at,
        "in_array": arrival.in_array,
        "job": arrival.job,
        "source": arrival.source,
        "batch_id": arrival.batch_id,
        "keeps_order": arrival.keeps_order,
        "trace": arrival.trace,
        "account": accounts.account_of(arrival.key_id, metadata, settings.usage_metadata),
        "custom_id": options.custom_id,
        "metadata": orjson.dumps(options.metadata) if options.metadata else None,
    }


def fingerprint_of(envelope: Envelope, retry_of: str | None) -> bytes:
    """A hash that is equal for equivalent envelopes, whatever their form and key order."""
    o = envelope.options
    options = [o.custom_id, o.priority or 0, o.expires_in, o.webhook, o.metadata or {}]
    if retry_of is not None:
        options.append(retry_of)
    asked = orjson.dumps([envelope.url, envelope.body, options], option=orjson.OPT_SORT_KEYS)
    return hashlib.sha256(asked).digest()[:16]


def choose_model(asked: str | None, tenant: str, settings: Settings) -> Target:
    """What a request runs on. To a tenant, a model that it may not use doesn't exist."""
    target = settings.default_target(tenant) if asked is None else settings.target(asked)
    if target and settings.may_use(tenant, target):
        return target
    if not (names := settings.targets_for(tenant)):
        message = "The service has no models. Its settings need an entry under `models`."
        raise RefusedError("model_not_found", message, param="model", http_status=404)
    if asked is None:
        message = f"The service has no default model. Give `model`, one of: {', '.join(names)}."
        raise RefusedError("invalid_request", message, param="model")
    message = wording.unknown("model", asked, names)
    raise RefusedError("model_not_found", message, param="model", http_status=404)


def check_webhook(url: str | None, settings: Settings) -> None:
    if problem := settings.webhooks.refusal(url):
        raise RefusedError("invalid_request", f"webhook: {problem}.", param="webhook")


def _check_support(url: str, body: dict[str, Any], target: Target, settings: Settings) -> None:
    """Refuse what none of the model's pools can serve. They may be on different engines."""
    refusals = [_refusal_by(pool, target.name, url, body) for pool in settings.pools(target.model)]
    if refusals[0] and all(refusals):
        raise refusals[0]


def _refusal_by(
    pool: ModelSettings, name: str, url: str, body: dict[str, Any]
) -> RefusedError | None:
    if message := endpoints.refusal(endpoints.kind_of(pool), url, name):
        return RefusedError(endpoints.UNSUPPORTED_ENDPOINT, message, param="model")
    if not (found := find_unsupported(pool.engine.type, body)):
        return None
    if url == bodies.RESPONSES:
        found = found._replace(param=_IN_A_RESPONSE.get(found.param, found.param))
    return RefusedError(UNSUPPORTED_PARAMETER, found.message(pool.engine.type), param=found.param)


def _check_token_ids(inputs: str | list[Any], target: Target, settings: Settings) -> None:
    """Refuse token ids unless allowed: another tokenizer's ids give a meaningless vector."""
    allowed = any(pool.allow_token_ids for pool in settings.pools(target.model))
    if not (isinstance(inputs[0], str) or allowed):
        message = (
            f"input: holds token ids, which the model {target.name!r} may read as other words. "
            "Send text: with LangChain's OpenAIEmbeddings, pass check_embedding_ctx_length=False. "
            "For ids of the model's own tokenizer, set `allow_token_ids: true` in its settings."
        )
        raise RefusedError("invalid_request", message, param="input")


def _check_media(endpoint: str, body: dict[str, Any], settings: Settings) -> None:
    """Allow media URLs only on listed hosts, since the engine fetches from inside the network."""
    holders = {"input" if endpoint == bodies.RESPONSES else "messages": body.get("messages", ())}
    if endpoint in bodies.SCORING:
        holders = dict(zip(scoring.names_in(body), scoring.sides(body), strict=True))
    for field, url in ((name, url) for name in holders for url in _media_urls(holders[name])):
        plain = re.match(r"https?://([A-Za-z0-9.-]{1,253})(:[0-9]+)?(/|$)", url)
        if not url.startswith("data:") and not (plain and plain[1].lower() in settings.media_hosts):
            message = (
                f"{field}: {wording.quoted(url)} is not on a host in the setting media_hosts. "
                "Send the media itself, as a data: URL."
            )
            raise RefusedError("invalid_request", message, param=field)


def _media_urls(messages: Iterable[Any]) -> Iterator[str]:
    for message in messages:
        content = message.get("content") if isinstance(message, dict) else None
        for part in content if isinstance(content, list) else ():
            for key in _MEDIA_KEYS:
                media = part.get(key)
                url = media.get("url") if isinstance(media, dict) else media
                if isinstance(url, str):
                    yield url
