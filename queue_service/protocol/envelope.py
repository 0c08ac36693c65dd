"""The envelope: a request as JSON, with the queue's options.

The flat form has `prompt` or `messages` beside chat parameters. The nested form has `url` and
`body`, like a line of an OpenAI batch file.
"""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self, TypeVar
from urllib.parse import urlsplit

import orjson
from pydantic import AfterValidator, BaseModel, Field, ValidationError, model_validator

from queue_service.base import strict_json, wording
from queue_service.base.validation import describe, locate, most_relevant_error
from queue_service.protocol import bodies
from queue_service.protocol.body_fields import Strict, Text
from queue_service.protocol.limits import MAX_METADATA_BYTES, MAX_METADATA_KEYS, MAX_REQUEST_BYTES

ModelT = TypeVar("ModelT", bound=BaseModel)

_GUIDED = ("guided_json", "guided_choice", "guided_regex", "guided_grammar")
_NOT_OFFERED = (
    *("add_special_tokens", "chat_template", "length_penalty", "mm_processor_kwargs"),
    *("prompt_logprobs", "return_token_ids", "return_tokens_as_token_ids", "use_beam_search"),
)


class RefusedError(Exception):
    """A request or call is refused. The API sends the code and the message to the caller."""

    def __init__(
        self, code: str, message: str, *, param: str | None = None, http_status: int = 400
    ) -> None:
        super().__init__(message)
        self.code = code
        self.param = param
        self.http_status = http_status


def _check_label(text: str) -> str:
    if "\0" in text:
        raise ValueError("can't hold a NUL character")
    return text


def _check_host(host: str) -> None:
    # Check DNS's length limits first, since IDNA encoding takes quadratic time.
    if len(host) > 254 or any(len(label) > 63 for label in host.split(".")):
        raise ValueError("too long for DNS")
    host.encode("idna")


def _check_webhook(url: str) -> str:
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        _check_host(parts.hostname or "")
    except ValueError:
        valid = False
    if not valid or not url.isprintable() or " " in url or "\\" in url:
        raise ValueError("must be an http or https URL, such as https://example.com/hook")
    return url


def _check_metadata(metadata: dict[str, Any]) -> dict[str, Any]:
    if (size := len(orjson.dumps(metadata))) > MAX_METADATA_BYTES:
        raise ValueError(f"is {size} bytes as JSON, over the limit of {MAX_METADATA_BYTES}")
    if len(metadata) > MAX_METADATA_KEYS:
        raise ValueError(f"has {len(metadata)} keys, over the limit of {MAX_METADATA_KEYS}")
    return metadata


Label = Annotated[str, Field(min_length=1, max_length=512), AfterValidator(_check_label)]
Webhook = Annotated[str, Field(max_length=2048), AfterValidator(_check_webhook)]
Priority = Annotated[int, Field(ge=-10, le=10)]
Lifetime = Annotated[float, Field(gt=0, le=365 * 86_400)]


class Options(Strict):
    """The queue's own options, which are never passed to an engine."""

    custom_id: Label | None = Field(None, description="Your own label. It need not be unique.")
    idempotency_key: Label | None = Field(
        None, description="Submitting again with the same key returns the first request."
    )
    priority: Priority | None = Field(None, description="Higher runs first. The default is 0.")
    expires_in: Lifetime | None = Field(
        None, description="Seconds after acceptance at which the request expires."
    )
    webhook: Webhook | None = Field(None, description="A URL that is called when the request ends.")
    metadata: Annotated[dict[str, Any], AfterValidator(_check_metadata)] | None = Field(
        None, description="Your own data, returned in the status."
    )


class FlatEnvelope(bodies.ChatParameters, Options):
    """The flat form of a request: `prompt` or `messages`, beside any OpenAI chat parameter."""

    prompt: Text | None = Field(None, description="One user message, in place of `messages`.")
    messages: bodies.Messages | None = None

    @model_validator(mode="after")
    def _check_input(self) -> Self:
        if (self.prompt is None) == (self.messages is None):
            raise ValueError("A request needs exactly one of `prompt` and `messages`")
        return self


class NestedEnvelope(Options):
    """The nested form of a request, which is the same as a line of an OpenAI batch file."""

    method: Literal["POST"] = "POST"
    url: str = Field(bodies.CHAT, description="The OpenAI endpoint that `body` is for.")
    body: dict[str, Any]
    stream: bool | None = Field(None, description="Ignored.")


@dataclass(slots=True)
class Envelope:
    """A validated request in either form, normalized to an endpoint, a body and options."""

    url: str
    body: dict[str, Any]
    options: Options


_NESTED_KEYS = {"body", "url", "method"}
_KNOWN_KEYS = FlatEnvelope.model_fields.keys() | NestedEnvelope.model_fields.keys()
_NOT_FOR_ENGINES = {"stream", "stream_options"}
_NOT_IN_BODY = _NOT_FOR_ENGINES | Options.model_fields.keys() | {"prompt"}
_JSON_TYPES = {list: "an array", str: "a string", bool: "a boolean", type(None): "null"}


def check_size(size: int) -> None:
    if size > MAX_REQUEST_BYTES:
        message = f"The request is over the limit of {MAX_REQUEST_BYTES >> 20} MiB."
        raise RefusedError("request_too_large", message, http_status=413)


def parse_json(body: bytes) -> Any:
    try:
        return strict_json.loads(body)
    except strict_json.NotJsonError as error:
        raise RefusedError("invalid_json", str(error)) from None


def parse_envelope(document: Any) -> Envelope:
    """Validate a parsed JSON document, or raise `RefusedError`."""
    if not isinstance(document, dict):
        kind = _JSON_TYPES.get(type(document), "a number")
        message = f'A request is a JSON object such as {{"prompt": "Hi"}}, not {kind}.'
        raise RefusedError("invalid_request", message)
    if problem := strict_json.find_problem(document):
        raise RefusedError("invalid_request", problem)
    flat = "prompt" in document or "messages" in document or _NESTED_KEYS.isdisjoint(document)
    document = _with_integers(document)
    return _parse_flat(document) if flat else _parse_nested(document)


def with_header_key(document: Any, key: bytes | None) -> Any:
    """Add the `Idempotency-Key` of an HTTP or Kafka header, unless the envelope has its own."""
    if key and isinstance(document, dict) and document.get("idempotency_key") is None:
        return document | {"idempotency_key": key.decode(errors="backslashreplace")}
    return document


def is_meant_as_request(document: Any) -> bool:
    """Whether a document has any envelope key, in which case its sender may expect a status."""
    return isinstance(document, dict) and not _KNOWN_KEYS.isdisjoint(document)


def salvage_options(document: dict[str, Any]) -> Options:
    """The valid options of an invalid request, so that its sender can still identify it."""
    valid: dict[str, Any] = {}
    for name in Options.model_fields.keys() & document.keys():
        option = {name: document[name]}
        if strict_json.find_problem(option) is None:
            try:
                Options.model_validate(option)
            except ValidationError:
                continue
            valid |= option
    return Options.model_validate(valid)


def _with_integers(fields: dict[str, Any]) -> dict[str, Any]:
    """Spreadsheets and data frames write 64 as 64.0, which engines refuse as a count."""
    return {
        key: int(value)
        if isinstance(value, float) and value % 1 == 0 and abs(value) < 2**53
        else value
        for key, value in fields.items()
    }


def _parse_flat(document: dict[str, Any]) -> Envelope:
    _refuse_misplaced(document, FlatEnvelope, "A flat request is a chat")
    options = check_fields(FlatEnvelope, document)
    body = {key: value for key, value in document.items() if key not in _NOT_IN_BODY}
    if options.prompt is not None:
        body["messages"] = [{"role": "user", "content": options.prompt}]
    return Envelope(bodies.CHAT, body, options)


def _parse_nested(document: dict[str, Any]) -> Envelope:
    if "input" in document:
        advice = '`input` goes inside `body`. Write {"url": …, "body": {"input": …}}.'
        raise RefusedError("invalid_request", advice)
    nested = check_fields(NestedEnvelope, document)
    if (url := bodies.endpoint_of(nested.url)) not in bodies.BODIES:
        message = f"url: {wording.quoted(url)} is not one of {', '.join(bodies.BODIES)}."
        raise RefusedError("invalid_request", message, param="url")
    given = _with_integers(nested.body)
    if url != bodies.RESPONSES:  # Its model has its own advice on chat's fields.
        _refuse_misplaced(given, bodies.BODIES[url], f"This request is for {url}")
    check_fields(bodies.BODIES[url], given, within="body")
    body = {key: value for key, value in given.items() if key not in _NOT_FOR_ENGINES}
    if url == bodies.RESPONSES and nested.metadata is None and body.get("metadata"):
        nested = check_fields(NestedEnvelope, document | {"metadata": body["metadata"]})
    return Envelope(url, body, nested)


def _refuse_misplaced(fields: dict[str, Any], model: type[BaseModel], situation: str) -> None:
    """Refuse a known field that `model` doesn't have, and say where it belongs."""
    for name in fields:
        if name in model.__pydantic_fields__:
            continue
        if name in _NESTED_KEYS and model is FlatEnvelope:
            advice = f"`{name}` belongs to the nested form, which has the prompt inside `body`."
        elif name in Options.model_fields:
            advice = f"`{name}` goes beside `body`, and not inside it."
        elif name == "system" and "messages" in model.__pydantic_fields__:
            advice = 'A system prompt goes in `messages`, as {"role": "system", "content": …}.'
        elif name == "extra_body":
            advice = (
                "`extra_body` is an argument of OpenAI's SDK. Put its fields beside the others."
            )
        elif name in _GUIDED:
            form = f'{{"structured_outputs": {{"{name.removeprefix("guided_")}": …}}}}'
            advice = f"`{name}` is vLLM's old name. Write {form}."
        elif name in _NOT_OFFERED:
            advice = f"`{name}` is a parameter of vLLM that the service does not pass on."
        elif urls := [url for url in bodies.BODIES if _takes(url, name)]:
            spelling = f'{{"url": "{urls[0]}", "body": {{"{name}": …}}}}'
            advice = f"{situation}, and `{name}` is for {' or '.join(urls)}. "
            advice += f"Write {spelling}, or leave it out."
        else:
            return
        raise RefusedError("invalid_request", advice)


def _takes(url: str, name: str) -> bool:
    field = bodies.BODIES[url].model_fields.get(name)
    return field is not None and field.annotation is not type(None)


def check_fields(
    model: type[ModelT], document: dict[str, Any], within: str | None = None
) -> ModelT:
    """Validate `document` or raise `RefusedError`. `within` is a prefix for the error's path."""
    try:
        return model.model_validate(document)
    except ValidationError as error:
        detail, whole = most_relevant_error(error), document
        if within is not None:
            whole, detail["loc"] = {within: document}, (within, *detail["loc"])
        raise RefusedError(
            "invalid_request", describe(detail, whole), param=locate(detail, whole) or None
        ) from None
