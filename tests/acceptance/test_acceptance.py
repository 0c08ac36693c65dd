import json
from datetime import UTC, datetime
from ipaddress import ip_network

import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from queue_service.acceptance.rules import Arrival, accept, accept_as_failed
from queue_service.base import addresses, strict_json
from queue_service.kafka.records import accepted_record, read_accepted
from queue_service.protocol import ids
from queue_service.protocol.envelope import FlatEnvelope, NestedEnvelope, RefusedError
from queue_service.settings import parse_settings
from tests.support.service import simulated

SETTINGS = parse_settings(
    {
        "models": [simulated()],
        "media_hosts": ["media.example"],
        "tenants": {"a": {"max_priority": 3}},
    }
)


def arrival(tenant="default"):
    return Arrival(tenant, datetime.now(UTC), ids.fresh())


def with_parts(count):
    return {"role": "user", "content": [{"type": "text", "text": "a"}] * count}


def embeddings(inputs, **fields):
    return {"url": "/v1/embeddings", "body": {"input": inputs, **fields}}


def with_image(url):
    return {
        "messages": [
            {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}
        ]
    }


@pytest.mark.parametrize(
    ("document", "said"),
    [
        ({}, "exactly one of `prompt` and `messages`"),
        ({"prompt": "a", "messages": [{"role": "user", "content": "b"}]}, "exactly one"),
        ({"prompt": ""}, "prompt: String should have at least 1 character"),
        ({"prompt": ["a"]}, "prompt: Input should be a valid string"),
        ({"messages": []}, "messages: List should have at least 1 item"),
        ({"messages": [{"content": "a"}]}, "messages[0].role: Field required"),
        ({"messages": [{"role": "user"}]}, "messages[0]: a user message needs `content`"),
        ({"messages": [{"role": "user", "content": [{}]}]}, "messages[0].content[0].type"),
        ({"prompt": "a", "max_tokens": "5"}, "max_tokens: Input should be a valid integer"),
        ({"url": "/v1/completions", "body": {"prompt": [1] * 1_000_000}}, "1,000,000 JSON values"),
        ({"prompt": "a", "prediction": {"a": [0.5] * 100_000}}, "100,000 JSON values"),
        ({"prompt": "a", "prediction": {"a": [1, 2**64]}}, "a[1] is an integer of more than 64"),
        ({"messages": [{"role": "user", "content": "a"}] * 10_001}, "at most 10000 items"),
        ({"messages": [with_parts(5001)] * 2}, "messages: has 10,002 content parts, over the"),
        ({"body": {"messages": [with_parts(10_001)]}}, "body.messages: has 10,001 content parts"),
        ({"prompt": "a", "webhook": f"http://{'é.' * 200}example"}, "webhook"),
        ({"prompt": "a", "max_tokens": 1.5}, "max_tokens"),
        ({"prompt": "a", "max_tokens": True}, "max_tokens"),
        ({"prompt": "a", "priority": 11}, "priority: Input should be less than or equal to 10"),
        ({"prompt": "a", "expires_in": 0}, "expires_in"),
        ({"prompt": "a", "metadata": {"k": "v" * 20_000}}, "over the limit of 16384"),
        ({"prompt": "a", "cache_salt": "theirs"}, "Unknown field 'cache_salt'"),
        ({"prompt": "a", "chat_template_kwargs": {"chat_template": "x"}}, "chat_template"),
        ({"prompt": "a", "webhook": "example.com/hook"}, "webhook: must be an http or https URL"),
        ({"prompt": "a", "webhook": "http://example.com:99999"}, "webhook"),
        ({"prompt": "a", "webhook": "http://example.com/\r\nX: y"}, "webhook"),
        ({"prompt": "a", "metadata": json.loads('{"a":' * 70 + "1" + "}" * 70)}, "64 levels"),
        ({"url": "/v1/images", "body": {}}, "url: '/v1/images' is not one of"),
        ({"method": "GET", "body": {}}, "method"),
        ({"url": "/v1/completions"}, "body: Field required"),
        (
            {"url": "/v1/embeddings", "body": {"inputs": "a"}},
            "body: Unknown field 'inputs'. Did you",
        ),
        ({"url": "/v1/completions", "body": {"prompt": [1, -1]}}, "body.prompt"),
        (embeddings(["a"] * 2049), "body.input: List should have at most 2048 items"),
        (embeddings([[1]] * 2049), "body.input: List should have at most 2048 items"),
        (embeddings(["a", "b", 3]), "body.input[2]: Input should be a valid string"),
        (embeddings(["a", ""]), "body.input[1]: String should have at least 1 character"),
        (embeddings([]), "body.input: List should have at least 1 item"),
        (embeddings([[9906, 1917]]), "check_embedding_ctx_length=False"),
        (embeddings([9906, 1917]), "check_embedding_ctx_length=False"),
        ({"prompt": "a", "stop": ["x"] * 17}, "stop: List should have at most 16 items"),
        ({"prompt": "a", "stop": ""}, "stop: String should have at least 1 character"),
        ({"prompt": "a", "truncate_prompt_tokens": 0}, "the number of tokens to keep"),
        ({"url": "/v1/completions", "body": {"prompt": "a", "max_tokens": 0}}, "`echo`"),
        ({"input": "a"}, "is a chat, and `input` is for /v1/embeddings or /v1/responses"),
        ({"prompt": "a", "echo": True}, '`echo` is for /v1/completions. Write {"url"'),
        ({"prompt": "a", "extra_body": {}}, "Put its fields beside"),
        ({"prompt": "a", "guided_json": {}}, '{"structured_outputs": {"json"'),
        ({"prompt": "a", "add_special_tokens": False}, "does not pass on"),
        ({"prompt": "a", "chat_template_kwargs": {"enable_thinking": "no"}}, "Write false"),
        ({"body": {"prompt": "a"}}, "`prompt` is for /v1/completions. Write"),
        ({"url": "/v1/completions", "prompt": "a"}, "`url` belongs to the nested form"),
        (embeddings("a", priority=1), "`priority` goes beside `body`"),
        (with_image("http://other.example/a.png"), "media_hosts"),
        (with_image("http://media.example@other.example/a.png"), "media_hosts"),
        (with_image("file:///etc/hostname"), "media_hosts"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_its_cause(document, said):
    with pytest.raises(RefusedError) as caught:
        accept(document, arrival(), SETTINGS)
    assert said in str(caught.value)


@pytest.mark.parametrize(
    "document",
    [
        {"messages": [with_parts(1)] * 10_000},
        {"url": "/v1/completions", "body": {"prompt": [7] * 999_000}},
        {"prompt": "a", "webhook": "https://bücher.example/hook"},
    ],
    ids=["parts", "token ids", "host"],
)
def test_what_is_within_the_limits_is_accepted(document):
    assert accept(document, arrival(), SETTINGS).body


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize(
    ("item", "count", "said"), [("[]", 500_000, "arrays and objects"), ("1", 4_000_000, "values")]
)
def test_too_much_structure_is_refused_before_it_is_parsed(encoding, item, count, said):
    never_closed = '["\\\\", "\u2200",' + f"{item}," * count
    with pytest.raises(strict_json.NotJsonError, match=f"limit of {count:,} {said}"):
        strict_json.loads(never_closed.encode(encoding))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_brackets_within_text_are_no_structure(encoding):
    document = {"a": "\\", "b": "\u2200", "prompt": '"[{,\\' * 300_000}
    assert strict_json.loads(json.dumps(document, ensure_ascii=False).encode(encoding)) == document


@pytest.mark.parametrize("url", ["data:image/png;base64,AAAA", "https://media.example/a.png"])
def test_media_can_be_inline_or_on_a_listed_host(url):
    assert url.encode() in accept(with_image(url), arrival(), SETTINGS).body


@pytest.mark.parametrize(("tenant", "granted"), [("default", 9), ("a", 3), ("unlisted", 0)])
def test_priority_is_capped_for_each_tenant(tenant, granted):
    assert accept({"prompt": "a", "priority": 9}, arrival(tenant), SETTINGS).priority == granted


def test_a_model_may_allow_token_ids_as_input():
    allowing = parse_settings({"models": [simulated() | {"allow_token_ids": True}]})
    assert b"[[7,8]]" in accept(embeddings([[7, 8]]), arrival(), allowing).body


def test_several_models_need_a_choice():
    several = parse_settings({"models": [simulated("a"), simulated("b")]})
    with pytest.raises(RefusedError, match="one of: a, b"):
        accept({"prompt": "a"}, arrival(), several)


def test_both_forms_are_the_same_request():
    flat = accept({"prompt": "a", "seed": 1}, arrival(), SETTINGS)
    body = {"messages": [{"content": "a", "role": "user"}], "seed": 1}
    nested = accept({"url": "/v1/chat/completions", "body": body}, arrival(), SETTINGS)
    assert (flat.fingerprint, orjson.loads(flat.body)) == (
        nested.fingerprint,
        orjson.loads(nested.body),
    )


def test_a_whole_number_with_a_point_is_that_number():
    pointed = accept({"prompt": "a", "max_tokens": 64.0, "priority": 1.0}, arrival(), SETTINGS)
    assert (b'"max_tokens":64,' in pointed.body, pointed.priority) == (True, 1)
    assert (
        b'"n":2,' in accept({"body": with_image("data:,") | {"n": 2.0}}, arrival(), SETTINGS).body
    )


@pytest.mark.parametrize(
    "fields",
    [
        {"messages": [{"role": "user", "content": [1] * 500}]},
        {"messages": [1] * 500},
        {"prompt": "a", "modalities": [1] * 500, "tools": [1] * 100, "stop": [1] * 9},
        {"prompt": "a", "logit_bias": {f"x{i}": 1 for i in range(500)}},
    ],
)
def test_a_long_list_of_errors_is_not_described_item_by_item(fields):
    with pytest.raises(ValidationError) as caught:
        FlatEnvelope.model_validate(fields)
    assert caught.value.error_count() < 5


VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(st.characters(exclude_categories=[])),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=5,
)
KEYS = st.sampled_from(sorted(FlatEnvelope.model_fields | NestedEnvelope.model_fields))


@settings(derandomize=True, max_examples=500, deadline=None, database=None)
@given(st.dictionaries(KEYS, VALUES, max_size=2))
def test_any_envelope_crosses_kafka_whole_or_is_refused(fields):
    document = strict_json.loads(json.dumps({"prompt": "a"} | fields).encode())
    try:
        request = accept(document, arrival(), SETTINGS)
    except RefusedError as refusal:
        assert str(refusal).encode()
        assert accept_as_failed(document, arrival(), SETTINGS, refusal).refusal is refusal
    else:
        assert read_accepted(accepted_record(request, SETTINGS.kafka).value) == request


@pytest.mark.parametrize(
    "address",
    [
        *("127.0.0.1", "0.0.0.0", "10.1.2.3", "172.16.0.1", "192.168.0.1", "169.254.0.1"),
        *(
            "192.0.0.192",
            "168.63.129.16",
            "100.64.0.1",
            "224.0.0.1",
            "255.255.255.255",
            "::",
            "::1",
            "fe80::1%lo",
            "fd00::1",
        ),
        *(
            "fec0::1",
            "ff0e::1",
            "::ffff:10.0.0.1",
            "64:ff9b::10.0.0.1",
            "2002:a00:1::",
            "64:ff9b:1::1",
        ),
    ],
)
def test_a_private_address_is_judged_private(address):
    assert not addresses.is_allowed(address, [])


@pytest.mark.parametrize("address", ["1.2.3.4", "2a00::1", "64:ff9b::1.2.3.4", "10.9.0.1", "::1"])
def test_a_public_or_listed_address_is_judged_allowed(address):
    assert addresses.is_allowed(address, [ip_network("10.9.0.0/16"), ip_network("::1")])
