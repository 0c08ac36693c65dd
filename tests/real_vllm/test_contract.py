"""Check what we send to vLLM and read from it against its own definitions, without an engine."""

import json
import subprocess

import pytest
import yaml

from queue_service.acceptance.engine_parameters import VLLM_DROPS
from queue_service.engines.http import metrics
from queue_service.engines.http.client import HttpClient
from queue_service.engines.protocol import Load
from queue_service.engines.vllm import command, loading
from queue_service.protocol.bodies import BODIES, CHAT, COMPLETIONS, EMBEDDINGS
from queue_service.settings import ModelSettings, load_settings, rayllm_args
from queue_service.settings.engines import PROMPT_LOGGING_VLLM_ARGS, RESERVED_VLLM_ARGS
from queue_service.tools.local.configuration import ON_GPU
from tests.real_vllm import official
from tests.real_vllm.no_device import INSIDE
from tests.support import ROOT, attempts
from tests.support.attempts import STAND_IN
from tests.support.model_files import RAYLLM, TAGS

DEPLOY = ROOT / "deploy"
FUNCTION = {"name": "f", "parameters": {"type": "object"}}
TRUNCATION = {"truncate_prompt_tokens": 8, "truncation_side": "left"}
DECODING = {
    **TRUNCATION,
    "user": "u",
    "temperature": 0.5,
    "top_p": 0.5,
    "stop": ["."],
    "seed": -1,
    "n": 2,
    "presence_penalty": 1,
    "frequency_penalty": 1,
    "logit_bias": {"1": 1},
    "max_tokens": 5,
    "stream": False,
    "stream_options": {},
    "top_k": -1,
    "min_p": 0.1,
    "min_tokens": 1,
    "repetition_penalty": 1.1,
    "ignore_eos": True,
    "stop_token_ids": [1],
    "model": "ours",
    "skip_special_tokens": False,
    "spaces_between_special_tokens": False,
    "include_stop_str_in_output": True,
    "bad_words": ["no"],
    "allowed_token_ids": [1, 2],
    "response_format": {"type": "json_object"},
    "structured_outputs": {"choice": ["a"]},
}
EVERY_PARAMETER = {
    CHAT: {
        **DECODING,
        "messages": [{"role": "developer", "content": "Hi"}],
        "metadata": {"a": "b"},
        "max_completion_tokens": 5,
        "logprobs": True,
        "top_logprobs": 2,
        "store": False,
        "tools": [{"type": "function", "function": FUNCTION}],
        "tool_choice": "none",
        "parallel_tool_calls": False,
        "functions": [FUNCTION],
        "function_call": "none",
        "reasoning_effort": "low",
        "verbosity": "low",
        "modalities": ["text"],
        "audio": {},
        "prediction": {},
        "web_search_options": {},
        "service_tier": "auto",
        "safety_identifier": "s",
        "prompt_cache_key": "k",
        "prompt_cache_retention": "24h",
        "prompt_cache_options": {},
        "chat_template_kwargs": {"a": 1},
        "add_generation_prompt": False,
        "continue_final_message": True,
        "include_reasoning": False,
        "thinking_token_budget": 8,
    },
    COMPLETIONS: DECODING
    | {"prompt": "A", "logprobs": 2, "echo": True, "suffix": "Z", "best_of": 2},
    EMBEDDINGS: {
        **TRUNCATION,
        "model": "ours",
        "user": "u",
        "input": [[1, 2]],
        "encoding_format": "base64",
        "dimensions": 8,
    },
}
# docs/reference/engines.md names them.
HINTS = {
    *("metadata", "store", "service_tier", "safety_identifier", "prediction", "verbosity"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
}


class VllmError(Exception):
    pass


@pytest.fixture(scope="module")
def vllm():
    """Calls a function of inside/probe.py."""
    words = [official.python(), "-P", INSIDE / "probe.py"]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as probe:

        def ask(*call):
            print(json.dumps(call), file=probe.stdin, flush=True)
            answer = json.loads(probe.stdout.readline())
            if "error" in answer:
                raise VllmError(answer["error"])
            return answer["value"]

        yield ask


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    """Only a model's config, with layers and heads enough for any split."""
    folder = tmp_path_factory.mktemp("weights")
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 32768}))
    return str(folder)


def words(model, weights="org/name"):
    source = loading.WeightsSource(weights, model.revision)
    engine = model.engine.model_copy(update={"command": [official.program()]})
    line = command.command_line(model, engine, source, "/socket")
    return line[line.index("serve") :]


def entry(args=None, **settings):
    return attempts.model({"type": "vllm", "args": args or {}}, weights="org/name", **settings)


def test_the_probe_refuses_what_vllm_does_not_know(vllm):
    with pytest.raises(VllmError, match="unrecognized arguments: --swap-space"):
        vllm("parse", words(entry({"swap_space": 4})))
    with pytest.raises(VllmError, match="messages"):
        vllm("ignored_fields", CHAT, {"model": "ours"})


def test_our_own_flags_mean_what_we_take_them_to(vllm):
    parsed = vllm("parse", words(entry(revision="abc", prompt_format=TAGS)))
    wanted = {
        "served_model_name": ["ours"],
        "revision": "abc",
        "tokenizer_revision": "abc",
        "generation_config": "vllm",
        "enable_prompt_tokens_details": True,
        "uds": "/socket",
        "disable_uvicorn_access_log": True,
        "enable_log_requests": False,
        "allowed_media_domains": ["none.invalid"],
        "tokenizer_mode": "hf",
        "chat_template_content_format": "string",
        "model": "org/name",
    }
    assert {name: parsed[name] for name in wanted} == wanted
    assert "<a>" in parsed["chat_template"]


@pytest.mark.parametrize(
    ("accelerator", "args", "layout"),
    [
        (None, {}, [1, 1, 1, "uni"]),
        ({"count": 1}, {}, [1, 1, 1, "uni"]),
        ({"count": 8}, {}, [8, 1, 1, "mp"]),
        ({"count": 4}, {"pipeline_parallel_size": 2}, [2, 2, 1, "mp"]),
        ({"count": 4}, {"data_parallel_size": 4}, [1, 1, 4, "uni"]),
        ({"count": 16, "hosts": 2}, {}, [8, 2, 1, "ray"]),
        ({"type": "TPU-V6E", "count": 4}, {}, [4, 1, 1, "uni"]),
        ({"type": "TPU-V6E", "topology": "4x4"}, {}, [16, 1, 1, "ray"]),
        ({"type": "TPU-V7X", "topology": "2x2x2"}, {}, [16, 1, 1, "ray"]),
    ],
)
def test_vllm_lays_a_model_out_as_we_mean(vllm, weights, accelerator, args, layout):
    official.needs_no_device()
    assert vllm("workers", words(entry(args, accelerator=accelerator), weights)) == layout


@pytest.mark.parametrize(
    "args",
    [
        {"max_model_len": 8192, "gpu_memory_utilization": 0.5, "seed": -1},
        {"limit_mm_per_prompt": {"image": 2}, "hf_overrides": {"rope_theta": 1.5}},
        {"allowed_media_domains": ["a.test", "b.test"], "ignore_patterns": ["*.bin"]},
        {"additional_config": {"sharding": {"sharding_strategy": {"tensor_parallelism": 4}}}},
    ],
)
def test_args_arrive_as_they_were_written(vllm, args):
    parsed = vllm("parse", words(entry(args)))
    assert {name: parsed[name] for name in args} == args


def test_a_key_within_an_arg_arrives(vllm):
    args = {"hf_overrides.use_cache": False, "hf_overrides.a_b": [1, 2], "hf_overrides.c": "d"}
    parsed = vllm("parse", words(entry(args)))
    assert parsed["hf_overrides"] == {"use_cache": False, "a_b": [1, 2], "c": "d"}


def test_every_switch_can_be_turned_off(vllm):
    ours = {*RESERVED_VLLM_ARGS, *PROMPT_LOGGING_VLLM_ARGS}
    switches = {name for name, is_switch in vllm("flags").items() if is_switch} - ours
    parsed = vllm("parse", words(entry(dict.fromkeys(switches, False))))
    assert len(switches) > 50
    assert {name for name in switches if parsed[name]} == set()


def test_the_args_that_we_name_exist_and_those_that_we_drop_do_not(vllm):
    flags = vllm("flags").keys()
    named = {*RESERVED_VLLM_ARGS, *PROMPT_LOGGING_VLLM_ARGS, *loading.ONLINE_ARGS}
    assert named - flags == set()
    assert {*rayllm_args._REMOVED_FROM_VLLM, *rayllm_args._MOVED} & flags == set()


def test_the_variables_that_we_set_exist(vllm, monkeypatch):
    monkeypatch.setattr("os.environ", {})
    model = entry()
    ours = {name for name in command.environment(model, model.engine) if name.startswith("VLLM_")}
    assert len(ours) > 3
    assert ours - set(vllm("variables")) == set()


def test_a_rayllm_file_is_accepted(vllm, weights, tmp_path):
    (tmp_path / "model.yaml").write_text(RAYLLM.replace("dtype: half", "dtype: float32"))
    (tmp_path / "settings.yaml").write_text("models: [model.yaml]")
    (model,) = load_settings(tmp_path / "settings.yaml", {}).models
    parsed = vllm("parse", words(model))
    assert (parsed["max_model_len"], parsed["hf_overrides"]) == (1024, {"rope_theta": 500.0})
    official.needs_no_device()
    assert vllm("workers", words(model, weights)) == [2, 1, 1, "mp"]


def test_the_models_that_we_ship_are_accepted(vllm):
    files = (DEPLOY / "settings.gpu.yaml", DEPLOY / "kubernetes" / "settings.yaml")
    models = [model for file in files for model in yaml.safe_load(file.read_text())["models"]]
    models = map(ModelSettings.model_validate, [*models, {"name": "dev", "weights": "w"} | ON_GPU])
    on_vllm = [model for model in models if model.engine.type == "vllm"]
    names = [vllm("parse", words(model))["served_model_name"] for model in on_vllm]
    assert names == [[model.name] for model in on_vllm]
    assert len(names) > 4


def test_the_metrics_that_we_read_exist(vllm, weights):
    page = vllm("metrics_page", words(entry(), weights))
    sampled = {line.partition("{")[0] for line in page.splitlines()}
    assert {name for name in metrics.LOAD_METRICS if name.startswith("vllm:")} - sampled == set()
    assert metrics.parse_load(page) == Load(0, 0, cache_usage=0, preemptions=0, progress=0)


@pytest.fixture
async def sent(monkeypatch):
    """Each path and body that the engine posts, on the way to a stand-in."""
    posts, send = [], HttpClient._send

    async def recording(client, url, body):
        if body is not None:
            posts.append((url.removeprefix("http://vllm"), body))
        return await send(client, url, body)

    monkeypatch.setattr(HttpClient, "_send", recording)
    return posts


def stand_in(**settings):
    words = [*STAND_IN, "--simulated", '{"delta_seconds": 0}']
    return attempts.started(
        attempts.model({"type": "vllm", "command": words}, weights="s3://w", **settings)
    )


async def test_vllm_knows_every_field_that_we_add(vllm, sent):
    async with stand_in(prompt_format=TAGS) as engine:
        await attempts.answer(engine, attempts.embedding())
        for attempt in (attempts.chat(seed=1, temperature=0), attempts.completion(top_k=5)):
            cuts = attempts.checkpoints(await attempts.events_of(engine, attempt))
            await attempts.resumed(engine, attempt, cuts[0])
    assert {path for path, _ in sent} == {*EVERY_PARAMETER, "/tokenize", "/detokenize"}
    assert {field for post in sent for field in vllm("ignored_fields", *post)} == set()


async def test_vllm_takes_every_parameter_that_we_let_through_but_for_hints(vllm, sent):
    async with stand_in() as engine:
        for url, body in EVERY_PARAMETER.items():
            assert body.keys() == BODIES[url].model_fields.keys()
            # vLLM takes one kind of constraint at a time.
            for other in ("response_format", "structured_outputs"):
                rest = {name: body[name] for name in body.keys() - {other, *VLLM_DROPS}}
                await attempts.events_of(engine, attempts.attempt(url, rest))
    assert {field for post in sent for field in vllm("ignored_fields", *post)} == HINTS


def test_vllm_would_drop_each_parameter_that_we_refuse(vllm):
    bodies = [(url, body | {"structured_outputs": None}) for url, body in EVERY_PARAMETER.items()]
    ignored = {field for post in bodies[:2] for field in vllm("ignored_fields", *post)}
    assert ignored - HINTS == VLLM_DROPS.keys()
