"""LoRA adapters on the default engine give what PEFT gives."""

import asyncio
import gc
import math
import shutil
from dataclasses import replace

import pytest
from safetensors.torch import load_file, save_file
from transformers import PreTrainedModel

from queue_service.engines.protocol import EngineDeadError
from tests.support.adapters import greedy_tokens, make_adapter
from tests.support.attempts import completion, events_of, model, started

pytestmark = pytest.mark.server

PROMPT, COUNT = list(range(10, 160)), 8


@pytest.fixture(scope="module")
def adapters(tiny_weights, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    return {
        "sql": make_adapter(tiny_weights, folder / "sql", 1),
        "law": make_adapter(tiny_weights, folder / "law", 2, r=2, use_rslora=True),
    }


async def test_one_batch_mixes_adapters_and_no_cached_prefix_crosses_them(tiny_weights, adapters):
    names = ["", "sql", "law"]
    expected = [greedy_tokens(tiny_weights, adapters.get(name), PROMPT, COUNT) for name in names]
    assert len(set(map(tuple, expected))) == 3
    attempt = completion(PROMPT, max_tokens=COUNT, temperature=0, ignore_eos=True)

    async def tokens(name, turn):
        *deltas, _ = await events_of(engine, replace(attempt, id=f"{name}{turn}", adapter=name))
        return [token for delta in deltas for token in delta.token_ids]

    async with started(
        model("transformers", weights=str(tiny_weights), adapters=adapters)
    ) as engine:
        assert [await tokens(name, 1) for name in names] == expected
        assert await asyncio.gather(*(tokens(name, 2) for name in names)) == expected


def test_a_request_names_an_adapter_and_runs_on_its_models_replica(
    tiny_weights, adapters, new_service
):
    entry = {"name": "chat", "weights": str(tiny_weights), "adapters": adapters}
    service = new_service(models=[entry], workers={"lease": 60})
    names = ["chat", "sql", "law"]
    handles = [
        service.client.submit("Hi", model=n, max_tokens=8, temperature=0, ignore_eos=True)
        for n in names
    ]
    results = [handle.result(90) for handle in handles]
    assert [(r.model, r.response["model"]) for r in results] == [(name, name) for name in names]
    assert len({result.text for result in results}) == 3
    assert len(service.model("chat")["replicas"]) == 1


async def test_a_start_that_fails_names_the_adapter_and_its_error_keeps_no_model(
    tiny_weights, tmp_path
):
    def models():
        gc.collect()
        return sum(PreTrainedModel in type(each).__mro__ for each in gc.get_objects())

    adapters = {"head": make_adapter(tiny_weights, tmp_path, 1, target_modules=["lm_head"])}
    before = models()
    with pytest.raises(EngineDeadError) as kept:
        async with started(model("transformers", weights=str(tiny_weights), adapters=adapters)):
            pass
    assert models() <= before
    assert "Can't load the adapter 'head'" in str(kept.value)


@pytest.mark.parametrize(("fault", "cause"), [("diverged", "NaN weights"), ("cut short", "header")])
async def test_an_adapter_with_broken_weights_is_refused_by_name(
    tiny_weights, adapters, tmp_path, fault, cause
):
    file = shutil.copytree(adapters["sql"], tmp_path / "bad") / "adapter_model.safetensors"
    if fault == "diverged":
        save_file({name: tensor * math.nan for name, tensor in load_file(file).items()}, file)
    else:
        file.write_bytes(file.read_bytes()[:100])
    settings = model("transformers", weights=str(tiny_weights), adapters={"bad": str(file.parent)})
    with pytest.raises(EngineDeadError, match=f"adapter 'bad'.*{cause}"):
        async with started(settings):
            pass
