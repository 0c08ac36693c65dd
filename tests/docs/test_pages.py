"""Checks of the written pages against the code. `scripts/lint` checks their links."""

import re

import pytest
import yaml

import queue_service
from queue_service.settings import parse_settings
from tests.support import ROOT

PAGES = [*ROOT.glob("docs/**/*.md"), ROOT / "README.md", ROOT / "CONTRIBUTING.md"]
FOLDERS = "api|benchmarks|consumers|deploy|examples|migrations|queue_service|scripts|tests"


def found_in_pages(pattern):
    return {each for page in PAGES for each in re.findall(pattern, page.read_text(), re.DOTALL)}


def test_every_path_that_a_page_names_exists():
    paths = found_in_pages(rf"`((?:{FOLDERS})/[\w./-]*)")
    assert paths and not [path for path in paths if not (ROOT / path).exists()]


def test_every_benchmark_that_a_page_names_exists():
    names = found_in_pages(r"python -m benchmarks\.([a-z_]+)")
    assert names and names <= {path.stem for path in (ROOT / "benchmarks").iterdir()}


@pytest.mark.parametrize("name", queue_service.__all__)
def test_the_sdk_reference_has_every_public_name(name):
    assert re.search(rf"`{name}\b", (ROOT / "docs/reference/python.md").read_text())


def test_every_example_of_settings_loads():
    documents = [yaml.safe_load(block) for block in found_in_pages(r"```yaml\n(.*?)```")]
    examples = [document for document in documents if "prompt" not in document]  # Not templates.
    assert examples
    for example in examples:
        if "kafka" in example:
            example["kafka"]["sasl_password"] = "from the environment"
        if "files" in example:
            example["files"]["options"]["secret_access_key"] = "from the environment"
        parse_settings({"models": [{"name": "chat", "engine": "simulated"}]} | example)
