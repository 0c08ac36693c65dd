"""Supervision of the child process, tested on a stand-in for vLLM."""

import asyncio
import json
import os
import signal
import stat
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from pydantic import ValidationError

from queue_service.engines import create_engine
from queue_service.engines.protocol import BadRequestError, EngineDeadError, TransientError
from queue_service.engines.vllm import command, loading, supervisor
from tests.support.attempts import (
    answer,
    chat,
    endless,
    is_alive,
    model,
    running,
    started,
    until,
    until_load,
)

pytestmark = pytest.mark.server


@pytest.fixture
def report(tmp_path):
    return tmp_path / "report.json"


@pytest.fixture
def vllm(stand_in_vllm, report):
    def settings(weights="s3://weights", simulated=None, **options):
        flags = ["--report", str(report), "--simulated", json.dumps(simulated or {})]
        return model({"type": "vllm", "command": stand_in_vllm + flags, **options}, weights=weights)

    return settings


async def child(report):
    async def is_written():
        return report.exists()

    await until(is_written)
    return json.loads(report.read_text())


async def until_nothing_is_left(report):
    facts = await child(report)

    async def is_gone():
        return not any(map(is_alive, facts["pids"])) and not Path(facts["socket"]).parent.exists()

    await until(is_gone)


def command_line(args=None, **settings):
    entry = model({"type": "vllm", "command": "vllm", "args": args or {}}, weights="w", **settings)
    return " ".join(
        command.command_line(entry, entry.engine, loading.source(entry, entry.engine, None), "/s")
    )


def test_the_default_command_line():
    assert command_line(revision="abc") == (
        "vllm serve w --served-model-name=ours --revision=abc --tokenizer-revision=abc"
        " --generation-config=vllm --enable-prompt-tokens-details --disable-uvicorn-access-log"
        " --no-enable-log-requests --tensor-parallel-size=1 --distributed-executor-backend=uni"
        " --allowed-media-domains none.invalid --uds=/s"
    )


@pytest.mark.parametrize(
    ("args", "flags"),
    [
        ({"max_model_len": 8192}, "--max-model-len=8192"),
        ({"--enforce-eager": True}, "--enforce-eager "),
        ({"enable_prefix_caching": False}, "--no-enable-prefix-caching "),
        ({"limit_mm_per_prompt": {"image": 2}}, '--limit-mm-per-prompt={"image": 2}'),
        ({"allowed_media_domains": ["a.test", "b.test"]}, "-domains a.test b.test --uds"),
        ({"allowed_media_domains": []}, "-domains none.invalid"),
        ({"generation-config": "auto"}, "ours --generation-config=auto --enable"),
    ],
)
def test_args_become_flags(args, flags):
    assert flags in command_line(args)


@pytest.mark.parametrize("name", ["port", "grpc", "ssl_keyfile"])
def test_args_can_not_move_the_server(name):
    with pytest.raises(ValidationError, match=f"'{name}'"):
        command_line({name: 8000})


async def test_what_vllm_would_drop_silently_fails_by_name(vllm):
    async with started(vllm()) as engine:
        with pytest.raises(BadRequestError, match=r"`functions`\. Use `tools`") as caught:
            await answer(engine, chat(functions=[{"name": "f"}]))
        assert caught.value.code == "unsupported_parameter"
        await answer(engine, chat(functions=[], modalities=["text"], store=True, max_tokens=1))


def test_args_can_not_put_prompts_in_the_log():
    with pytest.raises(ValidationError, match="'enable_log_requests'"):
        command_line({"enable-log-requests": True})


def test_the_environment_is_quiet_and_holds_only_vllms_own_secrets(monkeypatch):
    monkeypatch.setenv("QS_POSTGRES__URL", "secret")
    monkeypatch.setenv("VLLM_API_KEY", "secret")
    entry = model({"type": "vllm", "args": {"hf_token": "token"}}, weights="w")
    environment = command.environment(entry, entry.engine)
    assert "secret" not in environment.values()
    assert environment["VLLM_NO_USAGE_STATS"] == "1"
    assert environment["VLLM_MEDIA_URL_ALLOW_REDIRECTS"] == "0"
    assert environment["HF_TOKEN"] == "token"
    assert "hf-token" not in command_line({"hf_token": "token"})


@pytest.mark.parametrize(
    ("options", "cause"), [({}, "not installed"), ({"command": "absent"}, "can't run absent")]
)
async def test_a_missing_command_is_named(options, cause, monkeypatch):
    monkeypatch.setattr("shutil.which", lambda *_, **__: None)
    with pytest.raises(EngineDeadError, match=cause):
        async with started(model({"type": "vllm", **options}, weights="s3://w")):
            pass


async def test_the_child_is_private_in_our_group_and_gone_after_stop(
    vllm, report, tmp_path, monkeypatch
):
    too_long_for_a_socket = tmp_path / ("long" * 30)
    too_long_for_a_socket.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(too_long_for_a_socket))
    async with started(vllm()):
        facts = await child(report)
        folder = Path(facts["socket"]).parent
        assert facts["group"] == os.getpgrp()
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert not any(map(is_alive, facts["pids"]))
    assert not folder.exists()


async def test_tenants_do_not_share_the_prefix_cache(vllm):
    async with started(vllm()) as engine:
        responses = [await answer(engine, chat("x" * 200, t, max_tokens=1)) for t in "aab"]
    cached = [response["usage"]["prompt_tokens_details"]["cached_tokens"] for response in responses]
    assert cached == [0, 48, 0]


async def test_a_killed_server_is_a_death_and_takes_its_core_along(vllm, report):
    async with started(vllm()) as engine, running(engine, endless()) as events:
        os.kill((await child(report))["pids"][0], signal.SIGKILL)
        with pytest.raises(EngineDeadError):
            async for _ in events:
                pass
        await until_nothing_is_left(report)
        with pytest.raises(EngineDeadError):
            await engine.load()


async def test_a_dead_core_behind_a_live_server_is_told_from_a_transient_error(vllm):
    faults = {"kill_marker": "BOOM", "passing_marker": "OOPS"}
    async with started(vllm(simulated={"faults": faults})) as engine:
        with pytest.raises(TransientError):
            await answer(engine, chat("OOPS"))
        with pytest.raises(EngineDeadError):
            await answer(engine, chat("BOOM"))
        with pytest.raises(EngineDeadError):
            await engine.load()


async def test_a_server_that_exits_on_a_prompt_is_a_death_to_all_that_it_held(vllm):
    async with started(vllm(simulated={"faults": {"exit_marker": "BOOM"}})) as engine:
        held = [asyncio.create_task(answer(engine, endless())) for _ in range(20)]
        await until_load(engine, running=20, waiting=0)
        errors = await asyncio.gather(answer(engine, chat("BOOM")), *held, return_exceptions=True)
    assert {type(error) for error in errors} == {EngineDeadError}


async def test_what_a_serving_child_quotes_stays_out_of_the_log(vllm, report, capsys):
    logged = []

    async def has_ended():
        logged.append(capsys.readouterr().err)
        return "The end." in "".join(logged)

    async with started(vllm()):
        os.kill((await child(report))["pids"][0], signal.SIGUSR1)
        await until(has_ended)
    log = "".join(logged)
    assert 'File "/vllm/serving.py", line 9, in run\nValueError: can\'t read {[hidden]' in log
    assert "private" not in log


async def freeze(report):
    """Suspend the supervisor, the server and its engine core."""
    server, core = map(psutil.Process, (await child(report))["pids"])
    processes = [server.parent(), server, core]

    async def is_frozen():
        return all(process.status() == psutil.STATUS_STOPPED for process in processes)

    for process in processes:
        process.suspend()
    await until(is_frozen)
    return processes


async def test_a_frozen_child_is_stopped_with_no_grace(vllm, report):
    async with started(vllm()) as engine:
        processes = await freeze(report)
        await asyncio.wait_for(engine.stop(), supervisor.GRACE_SECONDS)
    assert not any(is_alive(process.pid) for process in processes)


async def test_a_start_has_a_deadline(vllm):
    with pytest.raises(EngineDeadError, match="not ready after"):
        async with started(vllm("s3://never-ready", start_timeout_seconds=0.2)):
            pass


async def test_stopping_during_the_start_leaves_nothing(vllm, report):
    engine = create_engine(vllm("s3://never-ready"))
    starting = asyncio.create_task(engine.start())
    facts = await child(report)
    starting.cancel()
    await engine.stop()
    assert not any(map(is_alive, facts["pids"]))


async def test_a_killed_supervisor_leaves_nothing_after_stop(vllm, report):
    async with started(vllm()):
        parent = psutil.Process((await child(report))["pids"][0]).parent()
        assert parent.ppid() == os.getpid()
        parent.kill()
    await until_nothing_is_left(report)


@pytest.mark.parametrize("frozen", [False, True])
async def test_the_child_does_not_outlive_a_killed_parent(vllm, report, frozen):
    program = (
        "import asyncio, sys; from queue_service.engines import ModelSettings, create_engine;"
        "asyncio.run(create_engine(ModelSettings.model_validate_json(sys.argv[1])).start())"
    )
    settings = vllm("s3://never-ready").model_dump_json()
    with subprocess.Popen([sys.executable, "-c", program, settings]) as parent:
        try:
            assert all(map(is_alive, (await child(report))["pids"]))
            processes = await freeze(report) if frozen else []
        finally:
            parent.kill()
    try:
        await until_nothing_is_left(report)
    finally:
        for process in processes:
            with suppress(psutil.Error):
                process.kill()


async def test_a_server_that_lacks_an_adapter_does_not_start(vllm, tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 4, "lora_alpha": 8}')
    (tmp_path / "adapter_model.safetensors").touch()
    settings = vllm(args={"lora_modules": None})
    with pytest.raises(EngineDeadError, match=r"adapter 'sql'.*`lora_modules`"):
        async with started(settings.model_copy(update={"adapters": {"sql": str(tmp_path)}})):
            pass
