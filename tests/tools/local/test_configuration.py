"""What `dev` makes of the user's settings, and of the programs on the machine."""

import os
import subprocess

import pytest

from queue_service.settings import load_settings
from queue_service.tools.local import configuration
from queue_service.tools.local.children import children_of
from queue_service.tools.local.folder import DataFolder
from queue_service.tools.local.postgres_programs import provide_postgres

SETTINGS = """
webhooks: {allow_private: [127.0.0.1], first_retry: 0.00001}
tenants: {default: {webhook_secrets: [whsec_c2VjcmV0]}}
default_model: remote
models:
  - {name: remote, engine: {type: openai, base_url: "http://127.0.0.1:9/v1", api_key: "no"}}
  - {name: big, weights: a/b, accelerator: {type: L4}, engine: {args: {max_model_len: 8192}}}
"""


@pytest.fixture
def put_on_path(tmp_path, monkeypatch):
    programs = tmp_path / "bin"
    programs.mkdir()
    monkeypatch.setenv("PATH", f"{programs}{os.pathsep}{os.environ['PATH']}")

    def put(name, script):
        (programs / name).write_text(f"#!/bin/sh\n{script}\n")
        (programs / name).chmod(0o755)
        return programs

    return put


def test_the_components_read_the_users_settings_with_nothing_lost(tmp_path):
    (tmp_path / "settings.yaml").write_text(SETTINGS)
    settings = configuration.load(tmp_path / "settings.yaml")
    written = configuration.write(settings, DataFolder(tmp_path))
    assert load_settings(written).model_dump() == settings.model_dump()


@pytest.mark.parametrize(
    ("listing", "engine"), [("echo 'GPU 0: NVIDIA L4'", "vllm"), ("exit 9", "transformers")]
)
def test_the_default_model_takes_vllm_only_where_a_gpu_answers(
    put_on_path, monkeypatch, listing, engine
):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    put_on_path("vllm", "exit 1")
    put_on_path("nvidia-smi", listing)
    [model] = configuration.load(None).models
    assert (model.name, model.engine.type) == ("chat", engine)
    assert (model.accelerator is not None) == (engine == "vllm")


def test_without_vllm_the_default_model_takes_the_gpu_on_transformers(put_on_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(configuration, "find_vllm", lambda: None)
    put_on_path("nvidia-smi", "echo 'GPU 0: NVIDIA L4'")
    [model] = configuration.load(None).models
    assert (model.engine.type, model.accelerator.count) == ("transformers", 1)


def test_settings_without_models_get_the_default_one(tmp_path):
    (tmp_path / "settings.yaml").write_text("workers: {lease: 3s}")
    settings = configuration.load(tmp_path / "settings.yaml")
    assert settings.workers.lease == 3
    assert settings.model_names == ["chat"]


def test_the_environment_reaches_the_default_model(monkeypatch):
    monkeypatch.setenv("QS_MODELS__0__REPLICAS", "2")
    assert configuration.load(None).models[0].replicas.min == 2


async def test_data_keeps_its_postgres_version_when_a_newer_is_installed(tmp_path, put_on_path):
    folder = DataFolder(tmp_path / "data")
    with children_of(folder) as children:
        old = await provide_postgres(children, folder)
        put_on_path("initdb", "exit 1")
        new = put_on_path("postgres", "echo 'postgres (PostgreSQL) 99.1'")
        assert await provide_postgres(children, folder) == new

        (folder.path / "postgres/data").mkdir(parents=True)
        shown = subprocess.check_output([old / "postgres", "--version"], text=True)
        version = shown.split()[2].partition(".")[0]
        (folder.path / "postgres/data/PG_VERSION").write_text(f"{version}\n")
        assert await provide_postgres(children, folder) != new
