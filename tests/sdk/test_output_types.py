"""`output=`: answers as Python values."""

import dataclasses
import datetime
import json
import pickle
from pathlib import Path
from typing import Literal

import pytest
from pydantic import BaseModel, ConfigDict, field_validator

from queue_service import AsyncClient, Client, RequestFailedError, Status
from queue_service.kafka import Producer
from queue_service.sdk import envelopes
from queue_service.sdk.output_types import OutputType


class Review(BaseModel):
    sentiment: Literal["good", "bad"]
    topics: list[str]


@dataclasses.dataclass
class Point:
    x: int


class Order(BaseModel):
    model_config = ConfigDict(strict=True)
    day: datetime.date
    places: list[Point] = []
    extras: dict[str, int] = {}

    @field_validator("day")
    @classmethod
    def _is_recent(cls, day):
        if day.year < 2000:
            raise ValueError("is too long ago")
        return day


def parsed(output, content, reason="stop", **message):
    choice = {"message": {"content": content, **message}, "finish_reason": reason}
    status = Status(id="req_1", status="succeeded", text=content, response={"choices": [choice]})
    return OutputType.of(output).parse(status)


@pytest.mark.parametrize(
    ("output", "text", "value"),
    [
        (Order, '{"day": "2024-02-29"}', Order(day=datetime.date(2024, 2, 29))),
        (Point, '{"x": 1}', Point(1)),
        (list[int], "[1, 2]", [1, 2]),
        (Literal["yes", "no"], '"no"', "no"),
        ({"type": "object"}, '{"a": 1}', {"a": 1}),
    ],
)
def test_an_answer_becomes_its_type(output, text, value):
    status = parsed(output, text)
    assert (status.status, status.text, status.parsed) == ("succeeded", text, value)


@pytest.mark.parametrize(
    ("status", "code", "words"),
    [
        (parsed(Review, '{"sentiment": "go', "length"), "invalid_output", "Raise max_tokens"),
        (parsed(Review, '{"sentiment": "so-so", "topics": []}'), "invalid_output", "sentiment: "),
        (parsed(Order, '{"day": "1900-01-01"}'), "invalid_output", "day: is too long ago"),
        (parsed({"type": "array"}, "{}"), "invalid_output", "doesn't fit the schema"),
        (parsed(Review, None, refusal="No"), "refusal", "No"),
    ],
)
def test_an_answer_that_does_not_fit_is_a_failure(status, code, words):
    assert (status.status, status.parsed, status.error.code) == ("failed", None, code)
    assert words in status.error.message


def test_the_schema_allows_no_keys_that_the_type_would_drop():
    form = envelopes.build("Hi", {}, OutputType.of(Order))["response_format"]["json_schema"]
    schema = form["schema"]
    assert (form["name"], schema["additionalProperties"]) == ("Order", False)
    assert schema["$defs"]["Point"]["additionalProperties"] is False
    assert schema["properties"]["extras"]["additionalProperties"] == {"type": "integer"}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"output": "out.csv"}, "the answer's type"),
        ({"output": Path("out.csv")}, "the answer's type"),
        ({"output": Review(sentiment="bad", topics=[])}, "the class Review"),
        ({"output": {"sentiment": "string"}}, "not a JSON schema"),
        ({"output": {"type": "text"}}, "schema is not valid"),
        ({"output": Client}, "a pydantic model"),
        ({"output": Review, "response_format": {"type": "json_object"}}, "only one"),
        ({"output": Review, "url": "/v1/embeddings", "body": {"input": "a"}}, "gives none"),
        ({"response_format": Review}, "as `output`"),
    ],
)
def test_a_wrong_output_is_refused_before_any_call(fields, words):
    client = Client()
    client.close()
    with pytest.raises(TypeError, match=words):
        client.submit(**fields)


def test_every_way_to_submit_parses(service):
    client, kafka = service.client, service.settings.kafka
    handle = client.submit("Fine", output=Review)
    status = handle.result(30)
    assert status.parsed == Review(**json.loads(status.text))
    assert pickle.loads(pickle.dumps(status)) == status
    with Producer(kafka.bootstrap_servers, topic_prefix=kafka.topic_prefix, url=service.url) as p:
        produced = p.submit("Fine", output=Review)
    others = [
        client.get(handle.id, output=Review).result(30),
        handle.retry().result(30),
        client.run(prompt="Fine", output=Review),
        *client.map(["Fine"], output=Review),
        produced.result(30),
    ]
    assert [other.parsed for other in others] == [status.parsed] * 5
    response = client.run(url="/v1/responses", body={"input": "Fine"}, output=Review)
    assert isinstance(response.parsed, Review)


def test_a_cut_answer_raises_and_fails_only_its_own_prompt_in_a_map(service):
    with pytest.raises(RequestFailedError, match="Raise max_tokens") as raised:
        service.client.run("Fine", output=Review, max_tokens=1)
    assert raised.value.status.text.startswith("{")
    prompts = [{"prompt": "a", "max_tokens": 1}, {"prompt": "b", "top_p": 9}, "c"]
    statuses = list(service.client.map(prompts, output=Review))
    assert [type(status.parsed) for status in statuses] == [type(None), type(None), Review]


async def test_the_asyncio_client_parses(service):
    async with AsyncClient(service.url) as client:
        handle = await client.submit("Fine", output=Review)
        statuses = [
            await handle.result(30),
            await client.get(handle.id, output=Review).wait(30),
            await client.run("Fine", output=Review),
            *[status async for status in client.map(["Fine"], output=Review)],
        ]
    assert [type(status.parsed) for status in statuses] == [Review] * 4
