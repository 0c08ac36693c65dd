"""Answers get columns of their own types, and the next job reads them from any format."""

import csv
import json
from pathlib import Path
from typing import Literal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pydantic import BaseModel

from queue_service.sdk.jobs.rows.kinds import ListOf, StructOf
from queue_service.sdk.jobs.schema_kinds import kind_of
from tests.support.runs import read_csv, read_lines, write_lines
from tests.support.tables import answered, prompts, saying, with_schema

OUTPUTS = ["o.csv", "o.tsv.gz", "o.json", "o.jsonl", "o.parquet", "o.xlsx", "o/", "o.parquet/"]


class Person(BaseModel):
    name: str
    age: int | None = None


class Review(BaseModel):
    sentiment: Literal["good", "bad"]
    topics: list[str]
    people: list[Person] = []
    is_urgent: bool = False
    code: int | str | None = None


GOOD = {
    "sentiment": "good",
    "topics": ["=price", "speed, cost"],
    "people": [{"name": "Ann", "age": 3}],
    "is_urgent": False,
    "code": "7",
}
BAD = {"sentiment": "bad", "topics": [], "people": [], "is_urgent": True, "code": 7}


def classified(output, *answers):
    lines = ({"say": each if isinstance(each, str) else json.dumps(each)} for each in answers)
    write_lines(Path("in.jsonl"), *lines)
    answered("in.jsonl", output, with_schema("{{ say }}", Review.model_json_schema()))
    return output


def column(name):
    return pq.read_table("o.parquet")[name]


def test_parquet_has_lists_and_structs_and_keeps_a_reply_that_does_not_fit_them():
    extra = BAD | {"why": "late"}
    classified("o.parquet", GOOD, extra, "Sure!")
    person = pa.struct({"name": pa.string(), "age": pa.int64()})
    assert column("answer.people").type == pa.list_(person)
    assert column("answer.topics").to_pylist() == [GOOD["topics"], [], None]
    answers = [GOOD | {"code": '"7"'}, BAD | {"code": "7"}, None]
    assert column("answer").to_pylist() == answers
    none, with_extra, text = column("raw_answer").to_pylist()
    assert (none, json.loads(with_extra), text) == (None, extra, "Sure!")


@pytest.mark.parametrize("output", OUTPUTS)
def test_the_next_job_reads_the_answers_from_any_format(output):
    classified(output, GOOD, BAD, GOOD | {"sentiment": "so-so"})
    template = (
        "{{ answer.sentiment }}|{{ answer.topics | join('; ') }}|{{ answer.topics | length }}|"
        "{% for person in answer.people %}{{ person.name }} {{ person.age + 1 }}{% endfor %}|"
        "{{ 'now' if answer.is_urgent }}|{{ answer.code | tojson }}|{{ 'speed' in answer.topics }}|"
        "{{ row['answer.topics'] | first if row['answer.topics'] }}"
    )
    good, bad, failed = prompts(output, template)
    assert good == 'good|=price; speed, cost|2|Ann 4||"7"|false|=price'
    assert bad == "bad||0||now|7|false|"
    assert failed.code == "earlier_failure"
    assert (
        prompts(output, "{{ status }} {{ answer.sentiment | default('') }}")[1] == "succeeded bad"
    )
    assert prompts(output, "{{ say }}")[2].startswith("{")


@pytest.mark.parametrize("output", OUTPUTS)
def test_a_third_job_tells_the_answers_of_two_apart(output):
    schema = {"properties": {"sentiment": {"type": "string"}, "reply": {"type": "string"}}}
    reply = saying('{"sentiment": "calm", "reply": "Thanks"}')
    second = with_schema("{{ answer.sentiment }}", schema)
    answered(classified("first.parquet", GOOD), output, second, lambda _: reply)
    template = "{{ answer.sentiment }} {{ answer_2.sentiment }} {{ row['answer_2.reply'] }}"
    assert prompts(output, template + " {{ answer.reply is defined }}") == [
        "good calm Thanks false"
    ]


@pytest.mark.parametrize("kept", [["answer", "answer.sentiment"], ["answer.sentiment"]])
def test_a_property_that_someone_corrected_wins_over_the_whole_answer(kept):
    [row] = read_csv(Path(classified("o.csv", GOOD)))
    with Path("o.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, [*kept, "answer.topics"], extrasaction="ignore")
        writer.writeheader()
        writer.writerow(row | {"answer.sentiment": "bad", "answer.topics": '["a", "b"]'})
    assert prompts("o.csv", "{{ answer.sentiment }} {{ answer.topics | join }}") == ["bad ab"]


def test_the_inputs_own_answer_stays_text_beside_the_new_properties():
    write_lines(Path("in.jsonl"), {"answer": "Paris"})
    template = with_schema("{{ answer }}", {"properties": {"score": {"type": "integer"}}})
    answered("in.jsonl", "o.csv", template, lambda _: saying('{"score": 4}'))
    assert prompts("o.csv", "{{ answer }} {{ answer.score }} {{ answer_2.score }}") == ["Paris 4 4"]


def test_embeddings_are_vectors_and_several_in_a_row_a_list_of_them():
    def embed(request):
        texts = request["body"]["input"]
        count = 1 if isinstance(texts, str) else len(texts)
        return {"data": [{"embedding": [0.1, 1]}] * count}

    template = {"url": "/v1/embeddings", "body": {"input": "{{ text }}"}}
    write_lines(Path("in.jsonl"), {"text": "a"}, {"text": ""})
    answered("in.jsonl", "o.parquet", template, embed)
    assert column("answer").type == pa.list_(pa.float32())
    answered("o.parquet", "o.jsonl", "{{ text }}")
    assert [line["answer"] for line in read_lines(Path("o.jsonl"))] == [[0.1, 1.0], None]
    write_lines(Path("in.jsonl"), {"text": ["a"]}, {"text": ["a", "b"]})
    answered("in.jsonl", "o.parquet", template, embed)
    assert column("answer").type == pa.list_(pa.list_(pa.float32()))
    assert list(map(len, column("answer").to_pylist())) == [1, 2]


def test_a_cell_of_documents_is_ranked_into_structs_or_scored_into_a_list():
    def ranked(request):
        ranks = enumerate(request["body"]["documents"])
        return {
            "results": [
                {"index": n, "relevance_score": 1, "document": {"text": text}} for n, text in ranks
            ]
        }

    Path("in.csv").write_text('id,q,found\n1,Why?,"[""a"", ""b""]"\n2,,\n')
    body = {"query": "{{ q }}", "documents": "{{ found }}"}
    answered("in.csv", "o.parquet", {"url": "/v1/rerank", "body": body}, ranked)
    assert prompts("o.parquet", "{{ answer[1].document.text }}")[0] == "b"
    assert column("error")[1].as_py().startswith("empty_row")
    template = {"url": "/v1/score", "body": {"text_1": "{{ q }}", "text_2": "{{ found }}"}}
    answered("in.csv", "o.parquet", template, lambda _: {"data": [{"score": 0.5}, {"score": 1}]})
    assert column("answer").to_pylist() == [[0.5, 1.0], None]


def test_several_choices_are_a_list_in_every_row():
    write_lines(Path("in.jsonl"), {"n": 1}, {"n": 2})
    template = {"prompt": "{{ n }}", "n": "{{ n }}"}
    answered("in.jsonl", "o.parquet", template, lambda request: saying(*"ab"[: request["n"]]))
    assert column("answer").to_pylist() == [["a"], ["a", "b"]]
    assert column("finish_reason").to_pylist() == [["stop"], ["stop", "stop"]]


def test_nested_json_gets_nested_columns_and_reads_back_the_same():
    rows = [
        {"id": 1, "tags": [], "who": {"name": "Ann", "more": [1, "a"]}, "any": {}},
        {"id": 2, "tags": ["a"], "who": {"name": None, "more": [{"b": 2**70}]}, "any": {}},
    ]
    write_lines(Path("in.jsonl"), *rows)
    answered("in.jsonl", "o.parquet", "{{ id }}")
    assert column("tags").type == pa.list_(pa.string())
    assert column("who").type == pa.struct({"name": pa.string(), "more": pa.list_(pa.string())})
    answered("o.parquet", "o.jsonl", "{{ id }}")
    assert [{name: line[name] for name in rows[0]} for line in read_lines(Path("o.jsonl"))] == rows


@pytest.mark.parametrize(
    ("schema", "kind"),
    [
        ({"enum": [1, 2.5, None]}, "number"),
        ({"const": True}, "boolean"),
        ({"type": ["array", "null"], "items": {"enum": ["a"]}}, ListOf("string")),
        ({"type": "array", "prefixItems": [{"type": "string"}], "items": {}}, "json"),
        ({"type": "object"}, "json"),
        ({"properties": {"a": True}, "additionalProperties": {"type": "string"}}, "json"),
        ({"properties": {"next": {"$ref": "#"}}}, StructOf((("next", "json"),))),
        ({"$ref": "#"}, "json"),
        ({"allOf": [{"$ref": "#/$defs/n"}], "$defs": {"n": {"type": "integer"}}}, "integer"),
        ({"anyOf": [{"type": "string"}, {"type": "integer"}]}, "json"),
        (True, "json"),
    ],
)
def test_a_schema_gets_a_type_that_holds_its_answers(schema, kind):
    assert kind_of(schema) == kind
