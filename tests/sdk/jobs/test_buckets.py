"""Files, folders and globs on s3:// and gs://, against rclone's S3 server."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from queue_service.sdk.jobs.errors import JobError
from queue_service.sdk.jobs.outputs import output_at
from queue_service.sdk.jobs.rows import writing
from queue_service.sdk.jobs.rows.table import TableError
from tests.support.service import closed_port
from tests.support.tables import answered, prompts

pytestmark = pytest.mark.server

TEXT = "{{ text }}"
KEY, SECRET = "the-key-id", "a-secret-key"


@pytest.fixture(scope="module")
def servers(program, tmp_path_factory):
    """The served folder, and an endpoint for each scheme. Only that for S3 checks signatures."""
    root, endpoints, processes = tmp_path_factory.mktemp("buckets"), {}, []
    command = [program("rclone"), "serve", "s3", root, "--dir-cache-time=0", "--config="]
    try:
        for scheme, options in (("s3", [f"--auth-key={KEY},{SECRET}"]), ("gs", [])):
            with closed_port() as port:
                endpoints[scheme] = f"http://127.0.0.1:{port}"
            processes.append(subprocess.Popen([*command, *options, f"--addr=127.0.0.1:{port}"]))
            while not _listens(port):
                assert processes[-1].poll() is None
                time.sleep(0.02)
        yield root, endpoints
    finally:
        for process in processes:
            process.kill()
            process.wait()


def _listens(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def bucket(servers, tmp_path, monkeypatch):
    """A new bucket's folder. With credentials given, obstore asks no metadata service for any."""
    root, endpoints = servers
    for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_"))]:
        monkeypatch.delenv(name)
    account = dict.fromkeys(("private_key", "private_key_id", "client_email"), "")
    account |= {"gcs_base_url": endpoints["gs"], "disable_oauth": True}
    for name, value in {
        "AWS_ENDPOINT": endpoints["s3"],
        "AWS_METADATA_ENDPOINT": endpoints["s3"],
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "GOOGLE_SERVICE_ACCOUNT_KEY": json.dumps(account),
        "XDG_STATE_HOME": str(tmp_path / "state"),
    }.items():
        monkeypatch.setenv(name, value)
    (folder := root / f"bucket-{len(list(root.iterdir()))}").mkdir()
    return folder


def save(path, *texts):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({"text": texts}), path)


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_a_file_a_folder_and_a_glob_are_read_and_written(bucket, monkeypatch, scheme):
    url = f"{scheme}://{bucket.name}"
    save(bucket / "in" / "lang=de AT" / "é.parquet", "c")
    save(bucket / "in" / "a.parquet", "a", "b")
    save(bucket / "input" / "other.parquet", "no")
    assert prompts(f"{url}/in", "{{ text }}{{ lang }}") == ["a", "b", "cde AT"]
    assert (
        prompts(f"{url}/in/*.parquet", TEXT) == prompts(f"{url}/in/a.parquet", TEXT) == ["a", "b"]
    )
    for rows, parts in ((1, 3), (2, 2)):
        monkeypatch.setattr(writing, "PART_ROWS", rows)
        answered(f"{url}/in/", f"{url}/out/", TEXT)
        assert names(bucket / "out")[1:] == [f"part-0000{n}.parquet" for n in range(parts)]
    assert pq.read_table(bucket / "out")["answer"].to_pylist() == ["a", "b", "c"]
    answered(f"{url}/out", f"{url}/out.xlsx", "{{ answer }}!")
    assert prompts(f"{url}/out.xlsx", "{{ answer_2 }}") == ["a!", "b!", "c!"]
    assert names(bucket) == ["in", "input", "out", "out.xlsx"]


@pytest.mark.parametrize("name", ["out.jsonl", "out/"])
def test_an_output_can_be_told_from_anothers_and_kept(bucket, tmp_path, name):
    output = output_at(f"s3://{bucket.name}/{name}")
    assert (output.stamp(), output.journal.is_relative_to(tmp_path / "state")) == (None, True)
    stamps = set()
    for text in ("a", "bb"):
        save(Path("in.parquet"), text)
        answered("in.parquet", output, TEXT)
        stamps.add(output.stamp())
        assert prompts(output.back_up(), "{{ answer }}") == [text]
    assert len(stamps - {None}) == 2
    assert names(bucket) == [name.rstrip("/") + end for end in ("", ".old", ".old2")]
    assert names(output.scratch) == []


def test_a_mistake_is_named_by_its_url_before_any_row_is_answered(bucket, monkeypatch):
    def refusal(source, output):
        with pytest.raises((JobError, TableError)) as raised:
            answered(source, output, TEXT, pytest.fail)
        assert SECRET not in str(raised.value)
        return str(raised.value)

    url = f"s3://{bucket.name}"
    save(bucket / "in" / "a.parquet", "a")
    save(Path("in.parquet"), "a")
    (bucket / "in" / "b.parquet").write_text("damaged")
    assert f"{url}/in/b.parquet can't be read as Parquet" in refusal(f"{url}/in", "out.csv")
    assert f"no file with content at {url}/gone" in refusal(f"{url}/gone", "out.csv")
    assert "NoSuchBucket" in refusal("s3://lost/in.csv", "out.csv")
    assert "a folder with other files" in refusal("in.parquet", f"{url}/in/")
    assert "part of the input" in refusal(f"{url}/in", f"{url}/in/out.parquet")
    assert "For a folder, end it in /" in refusal("in.parquet", f"{url}/out")
    assert "Credentials go in" in refusal(f"s3://{KEY}:{SECRET}@{bucket.name}/in", "out.csv")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", f"not-{SECRET}")
    assert f"Can't write {url}" in refusal("in.parquet", f"{url}/out.csv")
    monkeypatch.setitem(sys.modules, "obstore", None)
    assert "extra `cloud`" in refusal(f"{url}/in", "out.csv")
