"""Translate a body for llama.cpp, which silently ignores every parameter that it doesn't know."""

from queue_service.engines import parameters
from queue_service.engines.http.client import HttpClient
from queue_service.engines.parameters import Body, Prompt
from queue_service.engines.protocol import Attempt, BadRequestError, TransientError
from queue_service.protocol.bodies import CHAT, EMBEDDINGS

_IGNORED = (
    *("echo", "suffix", "best_of", "functions", "function_call", "modalities", "audio"),
    *("web_search_options", "min_tokens", "bad_words", "allowed_token_ids", "stop_token_ids"),
    *("structured_outputs", "include_stop_str_in_output"),
)
# Its own defaults are 40 and 0.05.
_NO_CUTOFFS = {"top_k": 0, "min_p": 0}


async def translate(client: HttpClient, attempt: Attempt, context: int | None) -> Body:
    body = {name: value for name, value in attempt.body.items() if value is not None}
    _check(attempt.url, body, context)
    if "truncate_prompt_tokens" in body:
        body |= await _truncate(client, body, context)
    if attempt.url == EMBEDDINGS:
        return body
    body = _NO_CUTOFFS | body
    if "repetition_penalty" in body:
        body["repeat_penalty"] = body.pop("repetition_penalty")
    return body | (_for_chat(body) if attempt.url == CHAT else _for_completion(body))


def _check(url: str, body: Body, context: int | None) -> None:
    ignored = [name for name in _IGNORED if body.get(name)]
    if url == CHAT or (context is None and body.get("truncate_prompt_tokens") == -1):
        ignored.append("truncate_prompt_tokens")
    for name in ignored:
        if not parameters.is_neutral(name, body.get(name)):
            raise unsupported(f"`{name}`")
    if context and (limit := parameters.max_tokens(body) or 0) > context:
        message = f"max_tokens is {limit}, but the model's context length is {context} tokens."
        raise BadRequestError(parameters.CONTEXT_EXCEEDED, message)


def _for_chat(body: Body) -> Body:
    changes: Body = {}
    if body.get("logprobs"):
        changes["top_logprobs"] = body.get("top_logprobs") or 1  # Its default is 20.
    if isinstance(choice := body.get("tool_choice"), dict):
        # It reads only a string, and takes an object for "auto".
        name = _function_name(choice)
        named = [tool for tool in body.get("tools", ()) if name and _function_name(tool) == name]
        if not named:
            raise unsupported("a `tool_choice` object that names no function in `tools`")
        changes |= {"tools": named, "tool_choice": "required"}
    return changes


def _function_name(tool: Body) -> object:
    function = tool.get("function")
    return function.get("name") if isinstance(function, dict) else None


def _for_completion(body: Body) -> Body:
    # It reads `stop` only as a list.
    changes: Body = {"stop": parameters.stop_strings(body) or None}
    if "logprobs" in body:
        # With 0, it would omit the chosen tokens' logprobs too.
        changes["logprobs"] = body["logprobs"] or 1
    # It reads `response_format` only in a chat.
    if (wanted := body.get("response_format", {})).get("type", "text") != "text":
        changes["json_schema"] = (wanted.get("json_schema") or {}).get("schema") or {
            "type": "object"
        }
    return changes


async def _truncate(client: HttpClient, body: Body, context: int | None) -> Body:
    limit, side = parameters.prompt_limit(body, context or 0), parameters.truncation_side(body)
    assert limit is not None
    cut = [await _cut(client, prompt, limit, side) for prompt in parameters.prompts(body)]
    return {"input" if "input" in body else "prompt": cut, "truncate_prompt_tokens": None}


async def _cut(client: HttpClient, prompt: Prompt, limit: int, side: str) -> list[int]:
    """Cut the text's own tokens, and keep those that the tokenizer puts around them."""
    if not isinstance(prompt, str):
        return parameters.truncated(prompt, limit, side)
    whole = await _tokenize(client, prompt, add_special=True)
    if len(whole) <= limit:
        return whole
    own = await _tokenize(client, prompt, add_special=False)
    added = len(whole) - len(own)
    start = next((at for at in range(added + 1) if whole[at : at + len(own)] == own), None)
    if start is None or added >= limit:
        return parameters.truncated(whole, limit, side)
    kept = parameters.truncated(own, limit - added, side)
    return whole[:start] + kept + whole[start + len(own) :]


async def _tokenize(client: HttpClient, text: str, *, add_special: bool) -> list[int]:
    reply = await client.post_json("/tokenize", {"content": text, "add_special": add_special})
    if not isinstance(tokens := reply.get("tokens"), list):
        raise TransientError("The server's reply has no tokens.")
    return tokens


def unsupported(what: str) -> BadRequestError:
    message = f"This model's server, llama.cpp, does not support {what} here."
    return BadRequestError("unsupported_parameter", message)
