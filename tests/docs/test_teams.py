"""The guide for five teams, and further changes of the settings file, on one `dev`."""

import httpx
import pytest
import yaml

from queue_service import Client, NotFoundError
from queue_service.tools.local.api_key import read_own_key
from queue_service.tools.local.folder import DataFolder
from tests.support import ROOT
from tests.support.dev_process import Dev
from tests.support.pages import CODE_BLOCK, run_examples
from tests.support.service import ENDLESS, eventually

pytestmark = [pytest.mark.server, pytest.mark.timeout(300)]

PAGE = "docs/how-to/teams.md"
SETTINGS = next(c for _, kind, c in CODE_BLOCK.findall((ROOT / PAGE).read_text()) if kind == "yaml")


@pytest.fixture(scope="module")
def dev(tmp_path_factory):
    work = tmp_path_factory.mktemp("teams")
    with Dev(work, work / ".queue-service", SETTINGS) as dev:
        dev.ready()
        dev.file = work / "settings.yaml"
        yield dev


def test_the_guide(dev):
    def edit(block):
        document = yaml.safe_load(dev.file.read_text())
        document["tenants"] |= yaml.safe_load(block)["tenants"]
        dev.file.write_text(yaml.safe_dump(document))

    assert run_examples(PAGE, dev.facts["url"], dev.file.parent, edit) == 8


@pytest.mark.long
def test_a_model_is_added_and_a_fault_is_shown_while_a_request_keeps_running(dev):
    url, key = dev.facts["url"], read_own_key(DataFolder(dev.data))
    as_admin = {"headers": {"Authorization": f"Bearer {key}"}, "trust_env": False}
    with Client(url, key) as client:

        def replicas():
            return {m["name"]: [r["pid"] for r in m["replicas"]] for m in client.fleet()["models"]}

        def problems():
            return " ".join(client.fleet()["problems"])

        running = client.submit("Count.", **ENDLESS)
        next(running.stream(60))
        before, facts, document = replicas(), dev.facts, yaml.safe_load(SETTINGS)
        document["models"].append({"name": "new", "engine": "simulated"})
        document["models"][0]["aliases"] = ["other"]
        dev.file.write_text(yaml.safe_dump(document))
        eventually(lambda: "tenants.research.budget.cost: 'new' needs an entry" in problems())
        with pytest.raises(NotFoundError):
            client.submit("Hi", model="new")

        document["prices"]["new"] = {"input": 1, "output": 1}
        document["tenants"]["default"] = {"weight": 3}
        dev.file.write_text(yaml.safe_dump(document | {"cors": {"allow_origins": ["*"]}}))
        eventually(lambda: "`cors` needs a restart" in problems() and "new" in replicas())
        # The API and `workers` each follow the file by themselves.
        eventually(lambda: '"new"' in httpx.get(f"{url}/v1/models", **as_admin).text)
        assert client.run("Hi", model="new", max_tokens=1, timeout=90).text
        assert client.run("Hi", model="other", max_tokens=1, timeout=90).model == "chat"

        assert replicas().items() >= before.items()
        assert dev.facts == facts
        assert (running.status().status, running.status().attempts) == ("running", 1)
        running.cancel()
