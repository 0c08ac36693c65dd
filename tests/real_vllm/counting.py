"""Interrupt an answer with a failure, and check that it resumes on another vLLM."""

import httpx
from prometheus_client.parser import text_string_to_metric_families

from queue_service.protocol.bodies import COMPLETIONS
from tests.real_vllm import official
from tests.support.service import eventually

# The model is so sure of each token that no rounding on a device changes one.
BODY = {"prompt": "1, 2, 3, 4, 5, 6, 7, 8,", "temperature": 0, "max_tokens": 360}
WHOLE = "".join(f" {number}," for number in range(9, 100))


def count_through(client, fault, replica=lambda: None):
    """Inject `fault` mid-answer. `replica` returns the pid that runs vLLM afterwards."""
    handle = client.submit(url=COMPLETIONS, body=BODY)
    # A stream that opens earlier may begin a second late, and a device is done by then.
    eventually(lambda: handle.status().status == "running", 60)
    stream, before = handle.stream(500), ""
    while " 20," not in before:
        before += next(stream)
    fault()
    streamed, ended = before + "".join(stream), handle.result(10)
    assert WHOLE.startswith(streamed)
    assert (ended.text, ended.attempts) == (streamed, 2)
    assert ended.usage["completion_tokens"] == BODY["max_tokens"]
    assert 0 < tokens_made(replica()) < BODY["max_tokens"]


def tokens_made(replica):
    with httpx.Client(transport=httpx.HTTPTransport(uds=official.socket(replica))) as http:
        families = text_string_to_metric_families(http.get("http://vllm/metrics").text)
    return next(f.samples[0].value for f in families if f.name == "vllm:generation_tokens")
