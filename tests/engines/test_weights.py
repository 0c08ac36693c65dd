"""Download weights with the real huggingface_hub client, from a fake hub on loopback."""

import asyncio
import json
import shutil
import sys
import time
from contextlib import suppress
from email.utils import formatdate

import psutil
import pytest
from filelock import FileLock

from queue_service.engines import create_engine, downloads
from queue_service.engines.hub import RateLimitPause
from queue_service.engines.protocol import EngineDeadError
from queue_service.engines.vllm import loading
from queue_service.engines.weights import Weights, WeightsError, WeightsSpec, find
from tests.support.attempts import model, started, until
from tests.support.dev_process import runs

pytestmark = pytest.mark.server

PLAIN = {"config.json": "{}", "tokenizer.json": "{}", "model.safetensors": "weights"}
SPEC = WeightsSpec("org/name")


@pytest.fixture
def hub(empty_hub):
    empty_hub.commit = empty_hub.publish("org/name", PLAIN)
    return empty_hub


def names(hub):
    (folder,) = hub.cache.glob("*/snapshots/*")
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def downloaders():
    found = []
    for each in filter(runs, psutil.Process().children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            if downloads.__name__ in each.cmdline():
                found.append(each)
    return found


async def eventually(holds):
    async def check():
        return holds()

    await until(check)


async def test_replicas_that_start_together_make_one_download_and_later_ones_none(hub):
    found = await asyncio.gather(downloads.provide(SPEC), downloads.provide(SPEC))
    assert {each.version for each in found} == {hub.commit}
    assert sum("/api/" in path and "/tree/" not in path for _, _, path in hub.requests) == 1
    assert hub.downloads("model.safetensors") == 1
    hub.requests.clear()
    assert (await downloads.provide(SPEC), hub.requests) == (found[0], [])


async def test_a_cancelled_download_is_killed_blocks_nobody_and_leaves_no_partial_file(hub):
    hub.unblocked.clear()
    first = asyncio.create_task(downloads.provide(SPEC))
    await eventually(lambda: hub.downloads("model.safetensors"))
    assert list(hub.cache.rglob("*.incomplete"))
    assert find(SPEC) is None
    first.cancel()
    await eventually(lambda: not downloaders())
    (partial,) = hub.cache.rglob("*.incomplete")
    (foreign := partial.with_name("busy.1234.incomplete")).touch()
    with FileLock(hub.cache / ".locks/models--org--name/busy.lock"):
        second = asyncio.create_task(downloads.provide(SPEC))
        await eventually(lambda: hub.downloads("model.safetensors") == 2)
    assert not partial.exists()
    hub.unblocked.set()
    assert (await second).version == hub.commit
    assert list(hub.cache.rglob("*.incomplete")) == [foreign]


@pytest.mark.long
async def test_a_download_ends_with_a_killed_replica(hub):
    hub.unblocked.clear()
    program = (
        "import asyncio; from queue_service.engines.downloads import WeightsSpec, provide;"
        "asyncio.run(provide(WeightsSpec('org/name')))"
    )
    replica = await asyncio.create_subprocess_exec(sys.executable, "-c", program)
    try:
        await eventually(lambda: hub.downloads("model.safetensors"))
        (child,) = downloaders()
    finally:
        replica.kill()
        await replica.wait()
    await eventually(lambda: not runs(child))


@pytest.mark.long
async def test_a_short_pause_is_waited_out(hub):
    hub.rate_limits = [("model.safetensors", {"Retry-After": "2"})]
    assert (await downloads.provide(SPEC)).format
    times = [at for at, _, path in hub.requests if path.endswith("model.safetensors")]
    assert times[1] - times[0] >= 2


async def test_a_long_pause_is_the_starts_error_and_binds_the_whole_node(hub):
    hub.rate_limits = [("/api/models", {"Retry-After": "600"})]
    for name in ("org/name", "org/other"):
        with pytest.raises(EngineDeadError, match=rf"429.*'{name}' resumes in (600|5\d\d) s"):
            await create_engine(model("transformers", weights=name)).start()
    assert len([path for _, _, path in hub.requests if "/org/" in path]) == 1


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"retry-after": "90"}, 90),
        ({"retry-after": "date"}, 90),
        ({"ratelimit": '"api";r=0;t=90'}, 90),
        ({"retry-after": "1e99"}, 3600),
    ],
)
def test_each_way_of_asking_for_a_pause_is_honoured(tmp_path, headers, seconds):
    if "date" in headers.values():
        headers = {"retry-after": formatdate(time.time() + 90, usegmt=True)}
    RateLimitPause(tmp_path).begin(headers)
    assert RateLimitPause(tmp_path).seconds_left == pytest.approx(seconds, abs=10)


def test_pauses_grow_where_the_hub_names_none(tmp_path, monkeypatch):
    pause, now = RateLimitPause(tmp_path), 0
    monkeypatch.setattr("queue_service.engines.hub.time.time", lambda: now)
    for longest in (1, 2, 4, 8):
        pause.begin({"retry-after": "soon"})
        pause.begin({})
        assert 0.74 * longest <= pause.seconds_left <= 1.01 * longest
        now += 100


async def test_only_one_format_is_fetched_and_a_missing_shard_is_noticed(hub):
    index = json.dumps({"weight_map": {"a": "model-1.safetensors", "b": "model-2.safetensors"}})
    needed = {"config.json": "{}", "vocab.txt": "a", "1_Pooling/config.json": "{}"}
    needed |= {"model.safetensors.index.json": index}
    needed |= {"model-1.safetensors": "1", "model-2.safetensors": "2"}
    spare = ("pytorch_model.bin", "onnx/model.onnx", "onnx/config.json", "consolidated.safetensors")
    hub.publish("org/name", needed | dict.fromkeys(spare, "x"))
    await downloads.provide(SPEC)
    assert names(hub) == set(needed)
    next(hub.cache.rglob("model-2.safetensors")).unlink()
    assert find(SPEC) is None


@pytest.mark.parametrize("lacks", [{"tree"}, {"api", "commits"}], ids=["no list", "only files"])
@pytest.mark.long
async def test_a_mirror_need_only_serve_files_by_name(hub, lacks):
    index = json.dumps({"weight_map": {"a": "model-1.safetensors", "b": "model-2.safetensors"}})
    files = {"config.json": "{}", "vocab.txt": "a", "model.safetensors.index.json": index}
    files |= {
        "modules.json": '[{"path": ""}, {"path": "1_Pooling"}]',
        "1_Pooling/config.json": "{}",
    }
    files |= {"model-1.safetensors": "1", "model-2.safetensors": "2"}
    commit, hub.lacks = hub.publish("org/name", files | {"pytorch_model.bin": "x"}), lacks
    assert (await downloads.provide(WeightsSpec("org/name", formats=()))).version == commit
    found = await downloads.provide(WeightsSpec("org/name", commit))
    assert (found.version, found.format, names(hub)) == (commit, "model*.safetensors", set(files))
    assert find(SPEC) == found


@pytest.mark.long
async def test_a_file_that_a_mirror_fails_on_is_not_taken_for_absent(hub):
    hub.lacks, hub.broken = {"tree"}, {"tokenizer.json"}
    with pytest.raises(WeightsError, match=r"answered 501 for \S+/tokenizer.json. Try again"):
        await downloads.provide(SPEC)
    hub.broken = set()
    await downloads.provide(SPEC)
    assert names(hub) == set(PLAIN)


@pytest.mark.long
async def test_a_tokenizer_that_another_program_left_out_of_the_cache_is_fetched(hub):
    from huggingface_hub import hf_hub_download

    for name in ("config.json", "model.safetensors"):
        hf_hub_download("org/name", name, endpoint=hub.env["HF_ENDPOINT"], cache_dir=hub.cache)
    await downloads.provide(SPEC)
    assert names(hub) == set(PLAIN)


@pytest.mark.long
async def test_a_refusal_says_what_to_do_and_shows_no_credential(hub, monkeypatch):
    with pytest.raises(WeightsError, match="header") as of_token:
        await downloads.provide(WeightsSpec("org/absent", token="hidden\n"))
    monkeypatch.setenv("HF_ENDPOINT", hub.env["HF_ENDPOINT"].replace("//", "//me:hidden@"))
    with pytest.raises(WeightsError, match=r"'org/absent'.*404.*HF_TOKEN") as of_mirror:
        await downloads.provide(WeightsSpec("org/absent"))
    assert "hidden" not in f"{of_token.value}{of_mirror.value}"


async def test_vllm_is_given_the_folder_of_the_pinned_commit_offline(hub, stand_in_vllm, tmp_path):
    files = {"config.json": "{}", "pytorch_model.bin": "old"}
    commit, report = hub.publish("org/name", files, "v2"), tmp_path / "report.json"
    command = [*stand_in_vllm, "--report", str(report)]
    engine = {"type": "vllm", "command": command, "args": {"hf_token": "hf_secret"}}
    async with started(model(engine, weights="org/name", revision="v2")) as engine:
        facts = json.loads(report.read_text())
        assert engine.revision == commit
    assert str(hub.cache / "models--org--name/snapshots" / commit) in facts["words"]
    assert (facts["offline"], names(hub)) == ("1", set(files))
    assert "Bearer hf_secret" in hub.tokens


async def test_a_format_that_only_vllm_knows_is_left_to_it_at_a_fixed_commit(hub):
    commit = hub.publish("org/name", {"README.md": "x", "q4.gguf": "x", "q8.gguf": "x"})
    entry = model("vllm", weights="org/name")
    found = await downloads.provide(loading.spec_for(entry, entry.engine))
    assert loading.source(entry, entry.engine, found) == loading.WeightsSource("org/name", commit)
    assert not hub.downloads(".gguf")


@pytest.mark.parametrize(
    ("args", "config", "is_offline"),
    [
        ({"trust_remote_code": True}, "{}", True),
        ({"trust_remote_code": True}, '{"auto_map": {}}', False),
        ({"tokenizer": "org/other"}, "{}", False),
        ({"speculative_config.model": "org/draft"}, "{}", False),
    ],
)
def test_vllm_stays_online_where_it_may_need_more(tmp_path, args, config, is_offline):
    (tmp_path / "config.json").write_text(config)
    entry = model({"type": "vllm", "args": args}, weights="org/name")
    found = Weights(str(tmp_path), "c0ffee", is_from_hub=True, format="*.safetensors")
    offline = loading.WeightsSource(str(tmp_path), None, {"HF_HUB_OFFLINE": "1"})
    expected = offline if is_offline else loading.WeightsSource("org/name", "c0ffee")
    assert loading.source(entry, entry.engine, found) == expected


@pytest.mark.parametrize(
    ("name", "args"),
    [("s3://b/model", {}), ("org/name:Q4_K_M", {}), ("org/name", {"load_format": "dummy"})],
)
def test_other_sources_are_left_to_vllm(name, args):
    entry = model({"type": "vllm", "args": args}, weights=name)
    assert loading.spec_for(entry, entry.engine) is None


def test_a_folders_revision_follows_its_content_alone(tmp_path):
    def revision(folder, **settings):
        return find(WeightsSpec(str(tmp_path / folder))).revision(model("simulated", **settings))

    (tmp_path / "a").mkdir()
    (tmp_path / "a/model.safetensors").write_bytes(bytes(2 << 20))
    shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=shutil.copy)
    assert revision("a") == revision("b")
    (tmp_path / "b/model.safetensors").write_bytes(bytes(1 << 20) + b"1" * (1 << 20))
    assert revision("a") != revision("b")
    assert revision("a/model.safetensors") != revision("b/model.safetensors")
    assert revision("a", revision="v3") == "v3"


def test_a_missing_folder_is_not_looked_for_on_the_hub(tmp_path):
    with pytest.raises(WeightsError, match="neither a folder nor a hub id"):
        find(WeightsSpec(str(tmp_path / "absent")))


@pytest.mark.parametrize("engine", ["simulated", {"type": "openai", "base_url": "http://a.test"}])
def test_an_engine_with_no_weights_reports_the_setting(engine):
    assert create_engine(model(engine, revision="v2", stop="x")).revision == "v2"
