"""The simulated engine's answers to schemas, choices, patterns and forced tool calls."""

import datetime as dt
import enum
import ipaddress
import json
import os
import re
import subprocess
import sys
import uuid
from decimal import Decimal
from typing import Annotated, Any, Literal

import jsonschema
import pydantic
import pytest
from pydantic import BaseModel, Field

from queue_service.engines.protocol import BadRequestError
from queue_service.engines.simulated import expected_text
from queue_service.engines.simulated.server import serve
from queue_service.settings.engines import SimulatedArgs
from tests.support.attempts import answer, chat, completion, model, started, text


class Size(enum.IntEnum):
    SMALL = 1
    LARGE = 2


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(ge=1, le=9)


class Dog(BaseModel):
    kind: Literal["dog"]
    weight: float = Field(gt=0, lt=0.001)


class Tree(BaseModel):
    left: "Tree | None"
    children: "list[Tree]"


class Review(BaseModel):
    sentiment: Literal["good", "bad"]
    topics: list[str]


class Everything(BaseModel):
    review: Review
    size: Size
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    tree: Tree
    note: str | None = None
    code: str = Field(pattern=r"^[A-Z]{2}-\d{3,5}(/[a-z]+)?$")
    slug: str = Field(pattern=r"^[a-z]+$", min_length=12, max_length=14)
    short: str = Field(max_length=2)
    long: str = Field(min_length=200)
    debt: int = Field(lt=-1000, multiple_of=7)
    share: float = Field(ge=0, le=1, multiple_of=0.25)
    price: Decimal
    pair: tuple[int, bool]
    sizes: set[Size] = Field(min_length=2)
    counts: dict[str, int]
    by_mood: dict[Literal["up", "down"], float]
    anything: Any
    day: dt.date
    moment: pydantic.AwareDatetime
    time: dt.time
    wait: dt.timedelta
    id: uuid.UUID
    other_id: pydantic.UUID1
    link: pydantic.HttpUrl
    address: ipaddress.IPv6Address


def as_json(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def answers(count=20, **fields):
    return [expected_text({"prompt": str(number)} | fields) for number in range(count)]


def tool(name, schema=None):
    return {"type": "function", "function": {"name": name, "parameters": schema}}


@pytest.fixture(params=["in process", "over HTTP"])
async def engine(request):
    async with serve(SimulatedArgs(token_seconds=0)) as url:
        own = {"type": "simulated", "args": {"token_seconds": 0.0001, "delta_seconds": 0.0002}}
        settings = own if request.param == "in process" else {"type": "openai", "base_url": url}
        async with started(model(settings)) as engine:
            yield engine


def test_pydantic_accepts_every_answer_to_its_schema():
    parsed = [
        Everything.model_validate_json(a)
        for a in answers(**as_json(Everything.model_json_schema()))
    ]
    assert {each.review.sentiment for each in parsed} == {"good", "bad"}
    assert {type(each.pet) for each in parsed} == {Cat, Dog}
    assert all(each.review.topics and each.counts for each in parsed)


@pytest.mark.parametrize(
    "schema",
    [
        {},
        {"type": ["integer", "null"], "not": {"type": "null"}},
        {"oneOf": [{"multipleOf": 2}, {"multipleOf": 3}], "type": "integer"},
        {"allOf": [Cat.model_json_schema(), {"properties": {"lives": {"minimum": 9}}}]},
        {"type": "array", "items": {"type": "integer"}, "contains": {"const": 1000}},
        {"patternProperties": {"^x-": {"type": "null"}}, "minProperties": 5},
        {"properties": {"a": {}, "b": {}, "c": False}, "required": ["b"], "maxProperties": 1},
        {"properties": {"next": {"$ref": "#"}}},
        {"$defs": {"a": {"$anchor": "here", "type": "boolean"}}, "$ref": "#here"},
        {"$schema": "http://json-schema.org/draft-07/schema#", "items": [{"const": 1}, {}]},
        {
            "$schema": "http://json-schema.org/draft-04/schema#",
            "type": "integer",
            "minimum": 1,
            "exclusiveMinimum": True,
            "maximum": 2,
        },
    ],
)
def test_answers_fit_schemas_that_are_written_by_hand(schema):
    for each in answers(5, structured_outputs={"json": json.dumps(schema)}):
        jsonschema.validate(json.loads(each), schema)


@pytest.mark.parametrize(
    "pattern",
    [
        r"yes|no",
        r"\(\d{3}\) \w+\.",
        r"[^a-zA-Z0-9]{2}\s[а-я]",
        r"(?:a(b|c)*?){2,}",
        r"(?=.*\d).{8}",
    ],
)
def test_answers_match_a_pattern(pattern):
    assert all(re.fullmatch(pattern, a) for a in answers(5, structured_outputs={"regex": pattern}))


def test_every_choice_is_given_for_some_prompt():
    assert set(answers(structured_outputs={"choice": ["a", "b", "ç"]})) == {"a", "b", "ç"}


def test_another_process_gives_the_same_answer():
    body = {"prompt": "a"} | as_json(Everything.model_json_schema())
    code = f"from queue_service.engines.simulated import *; print(expected_text({body}), end='')"
    environment = os.environ | {"PYTHONHASHSEED": "1"}
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert printed == expected_text(body)


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "integer", "minimum": 2, "maximum": 1},
        {"$ref": "#"},
        {"properties": {"a": {"$ref": "#"}}, "required": ["a"]},
        {"type": "array", "minItems": 10**12},
        {"type": "string", "pattern": "^(a{1000}){1000}$"},
    ],
)
def test_a_schema_without_a_small_answer_is_refused(schema):
    with pytest.raises(BadRequestError, match="can't make up an answer"):
        answers(1, **as_json(schema))


async def test_json_is_streamed_counted_and_cut_like_any_text(engine):
    wanted = as_json(Review.model_json_schema())
    whole = await answer(engine, chat(n=2, **wanted))
    assert Review.model_validate_json(text(whole, 1)) and text(whole) == text(whole, 1)
    assert whole["choices"][0]["finish_reason"] == "stop"
    cut = await answer(engine, chat(max_tokens=2, **wanted))
    assert (text(cut), cut["choices"][0]["finish_reason"]) == (text(whole)[:10], "length")
    assert cut["usage"]["completion_tokens"] == 2
    any_object = await answer(engine, completion(response_format={"type": "json_object"}))
    assert json.loads(text(any_object)).keys()


async def test_a_tool_is_called_only_if_the_request_forces_it(engine):
    tools = [tool("wait"), tool("review", Review.model_json_schema())]

    async def call(choice, tools=tools):
        [given] = (await answer(engine, chat(tools=tools, tool_choice=choice)))["choices"]
        [made] = given["message"].get("tool_calls") or [{"function": {}}]
        return made["function"].get("name"), made["function"].get("arguments"), given

    name, arguments, choice = await call({"type": "function", "function": {"name": "review"}})
    assert (name, choice["finish_reason"]) == ("review", "stop")
    assert Review.model_validate_json(arguments) and not choice["message"]["content"]
    name, arguments, choice = await call("required", tools[:1])
    assert (name, arguments, choice["finish_reason"]) == ("wait", "{}", "tool_calls")
    name, _, choice = await call("auto")
    assert (name, choice["message"]["content"]) == (None, expected_text({"prompt": "Hi"}))
