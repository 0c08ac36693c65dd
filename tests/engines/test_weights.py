import json
import socket

import pytest
from huggingface_hub.utils import filter_repo_objects

from queue_service.engines.weights import WeightsError, download, revision_of
from tests.engines.attempts import EMBEDDING_WEIGHTS, model

INDEX = json.dumps({"weight_map": {"a": "model-1.safetensors", "b": "model-2.safetensors"}})


def entry(weights):
    return model("transformers", weights=str(weights))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The files of a repository, by name, which download into `tmp_path`."""
    files = {}

    def snapshot_download(name, *, revision, local_files_only, **patterns):
        if not local_files_only and not files:
            raise OSError("403 Forbidden")
        for path in () if local_files_only else filter_repo_objects(files, **patterns):
            (tmp_path / path).parent.mkdir(exist_ok=True)
            (tmp_path / path).write_text(files[path])
        return tmp_path

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    return files


def names(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def test_a_folder_is_taken_as_it_is(tmp_path):
    assert download(entry(tmp_path)) == tmp_path


def test_a_missing_folder_is_not_looked_for_on_the_hub(tmp_path):
    with pytest.raises(WeightsError, match="neither a folder nor a hub id"):
        download(entry(tmp_path / "absent"))


def test_cached_weights_need_no_network(monkeypatch):
    settings = entry(EMBEDDING_WEIGHTS)
    folder = download(settings)
    calls = []
    monkeypatch.setattr(socket, "getaddrinfo", lambda *args, **_: calls.append(args))
    monkeypatch.setattr(socket.socket, "connect", lambda *args: calls.append(args))
    assert (download(settings), calls) == (folder, [])
    assert len(revision_of(settings, folder)) == 40


def test_exports_and_second_copies_are_left_on_the_hub(hub):
    needed = {"config.json", "model.safetensors", "vocab.txt", "1_Pooling/config.json"}
    spare = {"pytorch_model.bin", "onnx/model.onnx", "onnx/config.json", "consolidated.safetensors"}
    hub.update(dict.fromkeys(needed | spare, ""))
    assert names(download(entry("org/name"))) == needed


def test_the_older_format_serves_where_there_is_no_other(hub):
    hub.update({"config.json": "", "pytorch_model.bin": ""})
    assert names(download(entry("org/name"))) == set(hub)


def test_a_download_that_was_cut_short_is_finished(hub, tmp_path):
    hub.update({"config.json": "", "model.safetensors.index.json": INDEX})
    hub.update({"model-1.safetensors": "", "model-2.safetensors": ""})
    (download(entry("org/name")) / "model-2.safetensors").unlink()
    assert names(download(entry("org/name"))) == set(hub)


def test_a_refusal_says_what_to_do(hub):
    with pytest.raises(WeightsError, match=r"'org/name'.*HF_TOKEN.*403 Forbidden"):
        download(entry("org/name"))
