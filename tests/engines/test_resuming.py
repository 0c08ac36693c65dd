import pytest

from queue_service.engines.resuming import is_resumable
from tests.support.attempts import chat, completion, embedding

TEXT = {"type": "text", "text": "Hi"}
IMAGE = {"image_url": {"url": "data:image/png;base64,"}}
NEUTRAL = {"n": 1, "presence_penalty": 0, "repetition_penalty": 1.0, "min_tokens": 0, "seed": None}


@pytest.mark.parametrize(
    "attempt",
    [
        chat(),
        chat([TEXT], stop=["a"], logit_bias={"1": 5}, top_k=3, ignore_eos=True),
        chat(logprobs=False, tools=[], response_format={"type": "text"}, **NEUTRAL),
        chat(seed=0, temperature=0),
        completion([1, 2, 3], echo=False, best_of=1),
        completion(["Once"]),
    ],
)
def test_plain_generation_can_resume(attempt):
    assert is_resumable(attempt.url, attempt.body)


@pytest.mark.parametrize(
    "attempt",
    [
        chat(response_format={"type": "json_object"}),
        chat(structured_outputs={"regex": "a+"}),
        chat(tools=[{"type": "function"}]),
        chat(functions=[{"name": "f"}]),
        chat(seed=0),
        chat(presence_penalty=-1.0),
        chat(frequency_penalty=0.1),
        chat(repetition_penalty=1.1),
        chat(min_tokens=1),
        chat(n=2),
        chat(logprobs=True),
        chat(modalities=["text", "audio"]),
        chat([{"type": "image_url"} | IMAGE]),
        chat([TEXT | IMAGE | {"uuid": "a"}]),
        completion(logprobs=0),
        completion(best_of=2),
        completion(echo=True),
        completion(suffix="end"),
        completion(["one", "two"]),
        embedding(),
    ],
)
def test_what_a_longer_prompt_would_change_starts_over(attempt):
    assert not is_resumable(attempt.url, attempt.body)
