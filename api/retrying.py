"""The envelope of a retry: the original, with the caller's changes merged over it."""

from typing import Any

from queue_service import bodies, strict_json
from queue_service.envelope import Options, RefusedError, check_size

_OUTER = Options.model_fields.keys() | {"url", "method"}
_INPUTS = {"messages", "prompt", "input"}
_TOKEN_LIMITS = {"max_tokens", "max_completion_tokens"}
_AS_IN_RESPONSES = {"prompt": "input", "max_tokens": "max_output_tokens"}


def with_changes(original: dict[str, Any], changes: Any) -> dict[str, Any]:
    """Each change, in either spelling, replaces a whole field. A null removes it."""
    if not isinstance(changes, dict):
        message = 'The changes are a JSON object such as {"max_tokens": 500}.'
        raise RefusedError("invalid_request", message)
    if flaw := strict_json.find_flaw(changes):
        raise RefusedError("invalid_request", flaw)
    outer = _merge(original, {name: changes[name] for name in changes if name in _OUTER})
    url = outer.get("url", bodies.CHAT)
    given = _body_changes(changes, url)
    body = _merge(_inherited(original, url, given), given)
    if "body" not in original and _INPUTS.isdisjoint(body):
        message = (
            "This request failed on arrival, so its body was not kept. Give a whole request as the "
            "changes, with `prompt`, `messages` or `body`."
        )
        raise RefusedError("original_has_no_body", message)
    if given:
        check_size(len(strict_json.dumps(body)))
    return outer | {"body": body}


def _body_changes(changes: dict[str, Any], url: Any) -> dict[str, Any]:
    flat = {name: value for name, value in changes.items() if name not in {*_OUTER, "body"}}
    if not isinstance(nested := changes.get("body", {}), dict):
        raise RefusedError("invalid_request", "body: must be an object.", param="body")
    if url == bodies.CHAT and (prompt := flat.pop("prompt", None)) is not None:
        if (flat | nested).get("messages") is not None:
            message = "A request needs exactly one of `prompt` and `messages`."
            raise RefusedError("invalid_request", message, param="prompt")
        if not (isinstance(prompt, str) and prompt):
            message = "prompt: must be a string that is not empty."
            raise RefusedError("invalid_request", message, param="prompt")
        flat["messages"] = [{"role": "user", "content": prompt}]
    if url == bodies.RESPONSES:
        flat = {_AS_IN_RESPONSES.get(name, name): value for name, value in flat.items()}
    return flat | nested


def _inherited(original: dict[str, Any], url: Any, given: dict[str, Any]) -> dict[str, Any]:
    body: dict[str, Any] = original.get("body", {})
    if url != original.get("url"):
        # Another endpoint takes other parameters.
        return {"model": body.get("model")}
    # The two mean the same, and the one that was not changed might win.
    outdated = _TOKEN_LIMITS - given.keys() if _TOKEN_LIMITS & given.keys() else ()
    return {name: value for name, value in body.items() if name not in outdated}


def _merge(fields: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    removed = {name for name in fields if changes.get(name, True) is None}
    return {name: value for name, value in (fields | changes).items() if name not in removed}
