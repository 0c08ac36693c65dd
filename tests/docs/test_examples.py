"""Run the examples of the tutorial and the README, on the model that `dev` serves by default."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from queue_service.settings import parse_settings
from tests.support import ROOT
from tests.support.service import Service

MODEL = {"name": "chat", "weights": "HuggingFaceTB/SmolLM2-135M-Instruct"}
RUNNERS = {"sh": ["bash", "-euo", "pipefail", "-c"], "python": [sys.executable, "-c"]}
CODE_BLOCK = re.compile(r"^(<!-- not run -->\n)?```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.fixture(scope="module")
def url(new_document):
    # Loading the model blocks this process for longer than the tests' usual lease.
    service = Service(parse_settings(new_document(models=[MODEL], workers={"lease": 60})))
    yield service.url
    service.close()


@pytest.mark.parametrize("page", ["docs/tutorial.md", "README.md"])
def test_each_example_succeeds_and_prints_what_the_page_shows(page, url, tmp_path):
    """A `text` block must be part of the output of the example before it."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"QS_URL": url, "PATH": path, "no_proxy": "127.0.0.1"}
    text = (ROOT / page).read_text().replace("http://127.0.0.1:8000", url)
    outputs = []
    for is_skipped, language, code in CODE_BLOCK.findall(text):
        if language == "text":
            assert code.strip() in outputs[-1]
        elif language in RUNNERS and not is_skipped:
            command = [*RUNNERS[language], code]
            done = subprocess.run(
                command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=100
            )
            assert done.returncode == 0, f"{code}\n{done.stderr}"
            outputs.append(done.stdout)
    assert len(outputs) >= 3
