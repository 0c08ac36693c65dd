"""Typed output and tools through five LLM libraries, on what `scripts/run` starts."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.support import ROOT
from tests.support.dev_process import Dev

pytestmark = [pytest.mark.long, pytest.mark.server, pytest.mark.timeout(900)]

PROGRAMS = sorted(Path(__file__).with_name("programs").glob("with_*.py"))
NO_TRACING = {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false"}


@pytest.fixture(scope="module")
def python():
    venv = subprocess.check_output([ROOT / "scripts/install", "clients"], text=True)
    return Path(venv.strip(), "bin/python")


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    work = tmp_path_factory.mktemp("dev")
    with Dev(work, work / "data", settings=None) as dev:
        yield dev.ready()["url"]


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda path: path.stem)
def test_a_client_needs_only_the_address(program, python, url):
    address = {"OPENAI_BASE_URL": f"{url}/v1", "OPENAI_API_KEY": "any", "no_proxy": "127.0.0.1"}
    done = subprocess.run(
        [python, program],
        env=os.environ | address | NO_TRACING,
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout.splitlines()[-1])
    assert found["review"]["sentiment"] in ("good", "bad")
    assert "Paris" in found["city"]
