"""The service's order and preemption, as vLLM's own scheduler and counters see them."""

import random
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from queue_service.protocol.bodies import COMPLETIONS
from tests.real_vllm import counting, official
from tests.support.attempts import NAME
from tests.support.service import eventually

DOCUMENTS, QUESTIONS, WORDS = 48, 6, 1000
SLOTS = 4
# The cache holds about six documents. The paced worker runs no model, so long prompts are quick.
PACED = {
    "max_num_seqs": SLOTS,
    "num_gpu_blocks_override": 400,
    "additional_config": {"step_seconds": 0.02},
}
VOCABULARY = "the a of to in is you that it for on are with as his they at be this from or had by"


@pytest.fixture
def start(settings, new_service):
    def start(args=None):
        service = new_service(
            models=[settings(args=args).model_dump(mode="json", exclude_unset=True)]
        )
        official.ready_replica(service)
        return service.client

    return start


def vllm():
    transport = httpx.HTTPTransport(uds=official.socket())
    return httpx.Client(transport=transport, base_url="http://vllm", timeout=120)


def metric(name):
    with vllm() as http:
        families = text_string_to_metric_families(http.get("/metrics").text)
    return next(family.samples[0].value for family in families if family.name == f"vllm:{name}")


def shuffled_job(seed):
    chance = random.Random(seed)
    texts = [" ".join(chance.choices(VOCABULARY.split(), k=WORDS)) for _ in range(DOCUMENTS)]
    prompts = [f"{text}\nQuestion {number}?" for text in texts for number in range(QUESTIONS)]
    random.Random(0).shuffle(prompts)
    return [{"model": NAME, "prompt": prompt, "max_tokens": 8} for prompt in prompts]


def hit_rate(run, bodies):
    hits, queries = metric("prefix_cache_hits"), metric("prefix_cache_queries")
    assert [usage["completion_tokens"] for usage in run(bodies)] == [8] * len(bodies)
    return (metric("prefix_cache_hits") - hits) / (metric("prefix_cache_queries") - queries)


def test_a_shuffled_job_finds_its_documents_in_a_cache_that_holds_few_of_them(start):
    client = start(PACED)

    def directly(bodies):
        with vllm() as http, ThreadPoolExecutor(2 * SLOTS) as senders:
            replies = senders.map(lambda body: http.post(COMPLETIONS, json=body), bodies)
            return [reply.raise_for_status().json()["usage"] for reply in replies]

    def in_arrays(bodies):
        envelopes = ({"url": COMPLETIONS, "body": body} for body in bodies)
        return [status.usage for status in client.map(envelopes, progress=False)]

    direct, ours = hit_rate(directly, shuffled_job(1)), hit_rate(in_arrays, shuffled_job(2))
    most = 1 - 1 / QUESTIONS
    print(f"Cache hits: {direct:.1%} directly, {ours:.1%} through the service, {most:.1%} at most")
    assert direct < 0.25 * most
    assert ours > 0.85 * most


def test_an_urgent_request_preempts_an_answer_which_then_resumes(start):
    client = start()
    slow = [client.submit(url=COMPLETIONS, body=counting.BODY) for _ in range(official.SLOTS)]
    eventually(lambda: metric("num_requests_running") == official.SLOTS, 60)
    eventually(lambda: metric("generation_tokens") > 40, 60)

    urgent = client.submit("Hi", max_tokens=2, ignore_eos=True, priority=10).result(60)
    ended = [handle.result(300) for handle in slow]

    assert urgent.finished_at < min(status.finished_at for status in ended)
    assert len({status.text for status in ended}) == 1
    assert counting.WHOLE.startswith(ended[0].text)
    length = counting.BODY["max_tokens"]
    assert {(s.attempts, s.usage["completion_tokens"]) for s in ended} == {(1, length)}
    # A victim that started over would have repeated about 20 tokens.
    assert metric("generation_tokens") < len(slow) * length + 2 + 10
