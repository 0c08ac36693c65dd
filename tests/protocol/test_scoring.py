"""The bodies of /v1/rerank and /v1/score."""

import pytest

from queue_service.protocol import scoring
from queue_service.protocol.bodies import RERANK, SCORE
from queue_service.protocol.envelope import RefusedError, parse_envelope
from queue_service.protocol.footprints import BULK_BYTES, SMALL_BYTES, footprint


@pytest.mark.parametrize("url", ["/score", "/v1/score", "/rerank", "/v1/rerank", "/v2/rerank"])
def test_the_urls_of_vllms_batch_files_are_taken(url):
    is_score = url.endswith("score")
    body = {"queries" if is_score else "query": "a", "documents": "b"}
    envelope = parse_envelope({"method": "POST", "url": url, "body": body})
    assert (envelope.url, envelope.body) == (SCORE if is_score else RERANK, body)


@pytest.mark.parametrize(("first", "second"), scoring.SCORE_NAMES)
def test_one_query_meets_every_document_and_several_are_paired(first, second):
    def pairs(queries):
        body = parse_envelope({"url": SCORE, "body": {first: queries, second: ["x", ""]}}).body
        return scoring.pairs(*scoring.sides(body))

    assert pairs("a") == pairs(["a"]) == [("a", "x"), ("a", "")]
    assert pairs(["a", "b"]) == [("a", "x"), ("b", "")]


@pytest.mark.parametrize(
    ("url", "body", "said"),
    [
        (RERANK, {"query": "a"}, "body.documents: Field required"),
        (RERANK, {"query": "a", "documents": []}, "body.documents: List should have at least 1"),
        (RERANK, {"query": "a", "documents": ["b"] * 2049}, "at most 2048"),
        (RERANK, {"query": "a", "documents": ["b", None]}, "body.documents[1]"),
        (RERANK, {"query": "a", "documents": [{"text": "b"}]}, "Unknown field 'text'"),
        (
            RERANK,
            {"query": ["a"], "documents": ["b"]},
            "body.query: Input should be a valid string",
        ),
        (RERANK, {"queries": "a", "documents": ["b"]}, "`queries` is for /v1/score"),
        (SCORE, {"text_1": "a", "documents": "b"}, "exactly one of these pairs"),
        (SCORE, {"queries": "a", "documents": "b", "items": "c"}, "exactly one of these pairs"),
        (SCORE, {"text_1": ["a", "b"], "text_2": "c"}, "`text_1` has 2 items and `text_2` has 1"),
    ],
)
def test_a_bad_body_is_refused_with_its_cause(url, body, said):
    with pytest.raises(RefusedError) as refused:
        parse_envelope({"url": url, "body": body})
    assert said in str(refused.value)


def test_a_footprint_counts_returned_documents_and_copies_of_the_query():
    body = {"query": "a", "documents": ["b" * 4000] * 10}
    assert footprint(RERANK, body | {"return_documents": False}, 40_000) < SMALL_BYTES
    assert footprint(RERANK, body, 40_000) > SMALL_BYTES
    assert footprint(SCORE, {"queries": "a" * 1000, "items": ["b"] * 2000}, 9000) > BULK_BYTES
    assert footprint(SCORE, {}, 2) == 2
