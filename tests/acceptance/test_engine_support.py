"""What a submit refuses because the model can't serve it, or because its schema is invalid."""

import json
import threading
from datetime import UTC, datetime

import orjson
import pytest

from queue_service.acceptance import endpoints
from queue_service.acceptance.rules import Arrival, accept
from queue_service.protocol import ids
from queue_service.protocol.envelope import RefusedError
from queue_service.settings import parse_settings
from tests.support.service import eventually, simulated

LOCAL = {"name": "chat", "engine": "transformers", "weights": "nobody/has-this"}
VLLM = LOCAL | {"engine": "vllm"}
REMOTE = {"name": "chat", "engine": {"type": "openai", "base_url": "http://127.0.0.1:9/v1"}}
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
DRAFT_7 = "http://json-schema.org/draft-07/schema#"


def chat(**fields):
    return {"prompt": "Hi"} | fields


def to(path, **body):
    return {"url": f"/v1/{path}", "body": body}


def as_json(schema):
    return chat(response_format={"type": "json_schema", "json_schema": {"schema": schema}})


EVERY_ENDPOINT = {
    "chat": chat(),
    "responses": to("responses", input="Hi"),
    "embeddings": to("embeddings", input="Hi"),
    "rerank": to("rerank", query="a", documents=["b"]),
}


def refusal(document, *models):
    settings = parse_settings({"models": list(models)})
    try:
        accept(document, Arrival("default", datetime.now(UTC), ids.fresh()), settings)
    except RefusedError as error:
        return error
    return None


def served_by(model):
    refusals = {name: refusal(document, model) for name, document in EVERY_ENDPOINT.items()}
    assert {each.code for each in refusals.values() if each} <= {"unsupported_endpoint"}
    return {name for name, refused in refusals.items() if not refused}


def weights_in(folder, architecture, *modules):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"architectures": [architecture]}))
    if modules:
        (folder / "modules.json").write_text(json.dumps([{"type": name} for name in modules]))
    (folder / "model.safetensors").touch()
    return LOCAL | {"weights": str(folder)}


@pytest.mark.parametrize(
    ("model", "document", "param"),
    [
        (LOCAL, chat(n=2), "n"),
        (
            LOCAL,
            chat(structured_outputs={"structural_tag": "a"}),
            "structured_outputs.structural_tag",
        ),
        (LOCAL, chat(structured_outputs={"regex": "a", "choice": ["a"]}), "structured_outputs"),
        (LOCAL, chat(tools=[TOOL, {"type": "custom", "custom": {"name": "g"}}]), "tools[1]"),
        (LOCAL, chat(tools=[TOOL], tool_choice={"type": "allowed_tools"}), "tool_choice"),
        (LOCAL, chat(tools=[TOOL], tool_choice={"function": {"name": "g"}}), "tool_choice"),
        (LOCAL, chat(tool_choice="required"), "tool_choice"),
        (LOCAL, {"messages": [{"role": "user", "content": [IMAGE]}]}, "messages"),
        (LOCAL, to("completions", prompt="a", echo=True, logprobs=0), "logprobs"),
        (LOCAL, to("responses", input="a", reasoning={"effort": "high"}), "reasoning.effort"),
        (LOCAL, to("rerank", query="a", documents=[{"content": [IMAGE]}]), "documents"),
        (LOCAL, to("score", text_1="a", text_2="b", instruction="c"), "instruction"),
        (VLLM, chat(functions=[{"name": "f"}]), "functions"),
        (VLLM, to("completions", prompt="a", best_of=2), "best_of"),
    ],
)
def test_what_the_engine_cannot_serve_is_refused_by_name(model, document, param):
    refused = refusal(document, model)
    assert (refused.code, refused.param, refused.http_status) == (
        "unsupported_parameter",
        param,
        400,
    )
    assert f"`{param}`" in str(refused)
    assert refusal(document, REMOTE) is None
    assert refusal(document, model, simulated()) is None, "another pool can serve it"


@pytest.mark.parametrize(
    "document",
    [
        chat(n=1, user="u", min_tokens=0, tools=[], tool_choice="auto"),
        chat(presence_penalty=1, repetition_penalty=1.2, logit_bias={"1": 2}, logprobs=True),
        chat(tools=[TOOL], tool_choice=TOOL, parallel_tool_calls=False),
        chat(structured_outputs={"choice": ["a"], "regex": None, "disable_any_whitespace": False}),
        as_json({"type": "object"}),
        to("completions", prompt="a", echo=True),
        to("embeddings", input="a", dimensions=8, encoding_format="base64"),
        to("responses", input="a", instructions="b", background=True, max_output_tokens=3),
        to("score", queries="a", items=["b"], max_tokens_per_doc=3, use_activation=False),
    ],
)
def test_what_transformers_serves_or_ignores_is_accepted(document):
    assert refusal(document, LOCAL) is None


@pytest.mark.parametrize(
    ("architecture", "modules", "served"),
    [
        ("LlamaForCausalLM", (), {"chat", "responses"}),
        ("Qwen3ForCausalLM", ("Transformer", "Pooling"), {"embeddings", "rerank"}),
        ("BertForSequenceClassification", ("Transformer", "Pooling"), {"embeddings", "rerank"}),
        ("BertForSequenceClassification", ("Transformer",), {"rerank"}),
        ("BertForSequenceClassification", (), {"rerank"}),
    ],
)
def test_weights_on_this_host_tell_the_endpoints(tmp_path, architecture, modules, served):
    model = weights_in(tmp_path, architecture, *modules)
    eventually(lambda: served_by(model) == served)


def test_the_hubs_cache_tells_them_once_the_download_is_complete(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(endpoints, "_REREAD_SECONDS", 0)
    repository, model = tmp_path / "models--org--name", LOCAL | {"weights": "org/name"}
    weights_in(snapshot := repository / "snapshots" / "c0ffee", "LlamaForCausalLM")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("c0ffee")
    (snapshot / "model.safetensors").unlink()
    assert served_by(model) == EVERY_ENDPOINT.keys()
    (snapshot / "model.safetensors").touch()
    eventually(lambda: served_by(model) == {"chat", "responses"})


def test_a_drive_that_hangs_stops_no_submit(tmp_path, monkeypatch):
    thawed, reads = threading.Event(), []
    monkeypatch.setattr(endpoints, "kind_in", lambda _: reads.append(1) or thawed.wait())
    monkeypatch.setattr(endpoints, "_REREAD_SECONDS", 0)
    assert served_by(weights_in(tmp_path, "LlamaForCausalLM")) == EVERY_ENDPOINT.keys()
    eventually(lambda: len(reads) == 1)
    thawed.set()


@pytest.mark.parametrize(
    ("args", "served"),
    [
        ({}, EVERY_ENDPOINT.keys()),
        ({"runner": "generate"}, {"chat", "responses"}),
        ({"runner": "pooling"}, {"embeddings", "rerank"}),
        ({"convert": "classify"}, {"embeddings", "rerank"}),
    ],
)
def test_vllms_flags_tell_the_endpoints(args, served):
    assert served_by(VLLM | {"engine": {"type": "vllm", "args": args}}) == served


BAD = {"properties": {"age": {"type": "int"}}}
BAD_FUNCTION = {"name": "f", "parameters": BAD}


@pytest.mark.parametrize(
    ("document", "param", "said"),
    [
        (
            as_json(BAD),
            "response_format.json_schema.schema",
            "At properties.age.type: Unknown type 'int'",
        ),
        (as_json("Review"), "response_format.json_schema.schema", "must be an object"),
        (as_json({"required": "a"}), "response_format.json_schema.schema", "At required:"),
        (
            as_json({"items": {"$ref": "#/$defs/A"}}),
            "response_format.json_schema.schema",
            "'#/$defs/A'",
        ),
        (chat(structured_outputs={"json": json.dumps(BAD)}), "structured_outputs.json", "'int'"),
        (chat(structured_outputs={"json": "{"}), "structured_outputs.json", "Not JSON"),
        (
            chat(tools=[TOOL | {"function": BAD_FUNCTION}], tool_choice="required"),
            "tools[0].function.parameters",
            "'int'",
        ),
        (
            to(
                "responses",
                input="a",
                text={"format": {"type": "json_schema", "name": "n", "schema": BAD}},
            ),
            "text.format.schema",
            "'int'",
        ),
        (
            to(
                "responses",
                input="a",
                tools=[{"type": "function"} | BAD_FUNCTION],
                tool_choice="required",
            ),
            "tools[0].parameters",
            "'int'",
        ),
    ],
)
def test_an_invalid_schema_is_refused_with_its_place(document, param, said):
    for _ in range(2):
        refused = refusal(document, REMOTE)
        assert (refused.code, refused.param) == ("invalid_schema", param)
        assert str(refused).startswith(param) and said in str(refused)


@pytest.mark.parametrize(
    "outputs", [{"choice": []}, {"choice": "a"}, {"regex": 1}, {"grammar": {}}]
)
def test_a_constraint_of_the_wrong_type_is_refused(outputs):
    refused = refusal(chat(structured_outputs=outputs), REMOTE)
    assert (refused.code, refused.param) == (
        "invalid_request",
        f"structured_outputs.{min(outputs)}",
    )


@pytest.mark.parametrize(
    "document",
    [
        as_json({"items": [{"type": "string"}], "$schema": DRAFT_7}),
        as_json({"minimum": 0, "exclusiveMinimum": True}),
        as_json({"$schema": "urn:ours", "pattern": r"(?P<a>[\w-.])\Z", "x-order": 1}),
        as_json(
            {
                "$defs": {"A[b]": {}, "c/d": {}},
                "anyOf": [{"$ref": "#/$defs/A[b]"}, {"$ref": "#/$defs/c~1d"}],
            }
        ),
        as_json({"properties": {"$ref": {"const": {"$ref": "#/data"}}}}),
        chat(tools=[TOOL | {"function": BAD_FUNCTION}]),
    ],
)
def test_schemas_that_engines_take_are_passed_on_as_written(document):
    settings = parse_settings({"models": [REMOTE]})
    request = accept(document, Arrival("default", datetime.now(UTC), ids.fresh()), settings)
    body = orjson.loads(request.body)
    assert all(body[name] == document[name] for name in document.keys() - {"prompt"})
