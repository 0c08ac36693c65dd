"""Compile what a request asks of its answer, such as a schema or a tool call, for llguidance."""

import json
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from

from queue_service.engines.parameters import Body
from queue_service.engines.protocol import BadRequestError
from queue_service.engines.transformers import tool_calls
from queue_service.protocol.json_schemas import subschemas

_ANY_OBJECT = {"type": "object"}
_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}
# Where any whitespace is allowed, a model can go on writing it until its limit.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_BEST_EFFORT = {"lenient": True, "coerce_one_of": True}
_LIMITS = LLParserLimits(verbose_errors=False)


def has_format(body: Body) -> bool:
    """Whether the answer's text must have a certain form."""
    return bool(_structured(body))


def is_constrained(body: Body) -> bool:
    return has_format(body) or bool(tool_calls.offered(body))


def may_start_with_text(body: Body) -> bool:
    """Whether free text may come before the tool calls, or instead of them."""
    return body.get("tool_choice") in (None, "auto") and not has_format(body)


def new_matcher(body: Body, tokenizer: LLTokenizer) -> LLMatcher:
    try:
        has_tools = bool(tool_calls.offered(body))
        grammar = _with_calls(body, tokenizer) if has_tools else _format(body)
    except (TypeError, ValueError) as error:  # A submit checks only the tools that are forced.
        raise unusable(str(error)) from None
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=_LIMITS)
    if matcher.is_error():
        raise unusable(matcher.get_error())
    return matcher


def unusable(cause: str) -> BadRequestError:
    cause = " ".join(cause.split())[:400]
    return BadRequestError("invalid_request", f"The schema or grammar can't be enforced: {cause}")


def _structured(body: Body) -> Body:
    """The request's `structured_outputs`. As in vLLM, a `response_format` replaces them."""
    form = body.get("response_format") or {"type": "text"}
    if form["type"] != "text":
        schema = form["json_schema"].get("schema") if form["type"] == "json_schema" else None
        return {"json": _ANY_OBJECT if schema is None else schema}
    given = body.get("structured_outputs") or {}
    return {kind: value for kind, value in given.items() if value not in (None, False)}


def _format(body: Body) -> str:
    match _structured(body):
        case {"json": schema}:
            return _json(json.loads(schema) if isinstance(schema, str) else schema)
        case {"choice": choices}:
            return grammar_from("choice", json.dumps(choices))
        case {"regex": pattern}:
            return grammar_from("regex", pattern)
        case {"grammar": grammar}:
            return grammar_from("grammar", grammar)
    return _json(_ANY_OBJECT)


def _json(schema: Any, *, is_strict: bool = True) -> str:
    options = _LAYOUT if is_strict else _LAYOUT | _BEST_EFFORT
    return json.dumps({"grammars": [{"json_schema": _closed(schema) | {"x-guidance": options}}]})


def _with_calls(body: Body, tokenizer: LLTokenizer) -> str:
    """A grammar of tool calls, or of the request's usual answer if it leaves the model a choice."""
    opening, closing = (_tag(tag, tokenizer) for tag in (tool_calls.OPEN, tool_calls.CLOSE))
    choice, parts, calls = body.get("tool_choice"), {}, []
    for number, function in enumerate(tool_calls.offered(body)):
        schema = _ANY_OBJECT | (function.get("parameters") or _NO_ARGUMENTS)
        parts[f"f{number}"] = _json(schema, is_strict=bool(function.get("strict")))
        calls.append(f"{json.dumps(tool_calls.call_start(function['name']))} @f{number}")
    is_single = isinstance(choice, dict) or body.get("parallel_tool_calls") is False
    rules = [
        f'call: ({" | ".join(calls)}) "}}\\n" {closing}',
        "calls: call" if is_single else f'calls: call ("\\n" {opening} call)*',
    ]
    if may_start_with_text(body):
        lazy = "[lazy]" if opening.startswith('"') else ""
        rules += ["start: TEXT | text calls", f"text{lazy}: TEXT {opening}", r"TEXT: /(.|\n)*/"]
    elif choice in (None, "auto"):
        parts["answer"] = _format(body)
        rules.append(f"start: @answer | {opening} calls")
    else:
        rules.append(f"start: {opening} calls")
    named = [json.loads(part)["grammars"][0] | {"name": name} for name, part in parts.items()]
    return json.dumps({"grammars": [{"lark_grammar": "\n".join(rules)}, *named]})


def _tag(tag: str, tokenizer: LLTokenizer) -> str:
    """The tag in Lark's syntax: the model's own token for it, or else its text."""
    first, *rest = tokenizer.tokenize_str(tag, parse_special=True)
    return f"<[{first}]>" if not rest and tokenizer.is_special_token(first) else json.dumps(tag)


def _closed(schema: Any) -> Body:
    """Forbid keys that the schema allows only by omission, so that the model invents none."""
    copy: Body = json.loads(json.dumps(schema)) if isinstance(schema, dict) else {"allOf": [schema]}
    objects = list(subschemas(copy))
    if not any(map(_adds_properties, objects)):
        for each in objects:
            listed = each.get("properties")
            if listed and all(name in listed for name in each.get("required", ())):
                each.setdefault("additionalProperties", False)
    return copy


def _adds_properties(schema: Body) -> bool:
    is_mixed = "properties" in schema and schema.keys() & {"anyOf", "oneOf", "$ref"}
    return bool(is_mixed or schema.keys() & {"allOf", "minProperties"})
