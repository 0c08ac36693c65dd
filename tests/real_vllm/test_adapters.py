"""vLLM's server with LoRA adapters, under a replica."""

from transformers import AutoTokenizer

from tests.real_vllm import official
from tests.support.adapters import greedy_tokens, make_adapter
from tests.support.attempts import CHAT_WEIGHTS, downloaded

PROMPT, COUNT = "The capital of France is a city that " * 6, 6


def test_each_adapter_answers_as_peft_does_though_only_one_fits_in_a_batch(
    settings, new_service, tmp_path
):
    weights = downloaded(CHAT_WEIGHTS)
    adapters = {n: make_adapter(weights, tmp_path / n, seed) for seed, n in enumerate(["a", "b"])}
    entry = settings().model_dump(mode="json", exclude_unset=True)
    entry |= {"adapters": adapters, "max_adapters": 1}
    service = new_service(models=[entry], workers={"lease": 30})
    official.ready_replica(service)

    names, tokenizer = [entry["name"], "a", "b"], AutoTokenizer.from_pretrained(weights)
    body = {"prompt": PROMPT, "max_tokens": COUNT, "temperature": 0, "ignore_eos": True}
    handles = [
        service.client.submit(url="/v1/completions", body=body | {"model": n}) for n in names * 2
    ]
    results = [handle.result(120) for handle in handles]
    expected = [
        tokenizer.decode(
            greedy_tokens(weights, adapters.get(name), tokenizer.encode(PROMPT), COUNT),
            skip_special_tokens=True,
        )
        for name in names
    ]
    assert len(set(expected)) == 3
    assert [result.text for result in results] == expected * 2
    assert [result.response["model"] for result in results] == names * 2
