"""The simulated model's answers to a schema, a list of choices, a pattern or a forced tool call."""

from typing import Any, NamedTuple

import orjson

from queue_service.engines.parameters import Body
from queue_service.engines.protocol import BadRequestError
from queue_service.engines.simulated import instances
from queue_service.engines.simulated.budget import BudgetedRandom, NoMatchError
from queue_service.protocol.json_schemas import forced_functions

_ANY_OBJECT = {"type": "object"}
_NO_ARGUMENTS = {"type": "object", "properties": {}}


class Structured(NamedTuple):
    """An answer in the form that the request asks for."""

    text: str
    function: str | None = None
    """The function that is called, in which case the text is its arguments."""


def answer(prompt: str, body: Body) -> Structured | None:
    """Return None if any text will do. A grammar is not followed."""
    outputs, form = body.get("structured_outputs") or {}, body.get("response_format") or {}
    if functions := forced_functions(body):
        random = BudgetedRandom(prompt)
        function = random.choice(functions)
        given = function.get("parameters")
        schema = _ANY_OBJECT | given if given and isinstance(given, dict) else _NO_ARGUMENTS
        return Structured(_json(schema, random), str(function.get("name")))
    if form.get("type") == "json_schema":
        schema = form["json_schema"].get("schema")
        return Structured(_json(_ANY_OBJECT if schema is None else schema, BudgetedRandom(prompt)))
    if form.get("type") == "json_object" or outputs.get("json_object"):
        return Structured(_json(_ANY_OBJECT, BudgetedRandom(prompt)))
    if outputs.get("json") is not None:
        return Structured(_json(outputs["json"], BudgetedRandom(prompt)))
    if isinstance(choices := outputs.get("choice"), list) and choices:
        return Structured(str(BudgetedRandom(prompt).choice(choices)))
    if outputs.get("regex"):
        schema = {"type": "string", "pattern": f"^(?:{outputs['regex']})$"}
        return Structured(orjson.loads(_json(schema, BudgetedRandom(prompt))))
    return None


def _json(schema: Any, random: BudgetedRandom) -> str:
    try:
        return instances.json_for(
            orjson.loads(schema) if isinstance(schema, str) else schema, random
        )
    except (NoMatchError, orjson.JSONDecodeError):
        message = (
            "This model's engine, simulated, can't make up an answer that fits the schema or "
            "pattern. Check that one exists, or try a real model."
        )
        raise BadRequestError("unsupported_parameter", message) from None
