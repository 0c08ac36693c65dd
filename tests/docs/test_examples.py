"""Run the examples of the first pages, on the model that `dev` serves by default."""

import pytest

from queue_service.settings import parse_settings
from tests.support.pages import run_examples
from tests.support.service import Service

MODEL = {"name": "chat", "weights": "HuggingFaceTB/SmolLM2-135M-Instruct"}


@pytest.fixture(scope="module")
def url(new_document):
    # Loading the model blocks this process for longer than the tests' usual lease.
    service = Service(parse_settings(new_document(models=[MODEL], workers={"lease": 60})))
    yield service.url
    service.close()


@pytest.mark.parametrize(
    ("page", "least"),
    [
        ("docs/tutorial.md", 3),
        ("README.md", 3),
        pytest.param("docs/how-to/anthropic-sdk.md", 2, marks=pytest.mark.long),
    ],
)
def test_each_example_succeeds_and_prints_what_the_page_shows(page, least, url, tmp_path):
    assert run_examples(page, url, tmp_path) >= least
