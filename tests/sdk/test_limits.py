"""What the clients and jobs do at a tenant's rate and budget, and once its key has ended."""

import pickle
import re
from concurrent.futures import ThreadPoolExecutor

import pyarrow
import pytest

from queue_service import (
    AuthenticationError,
    BudgetSpentError,
    Client,
    RateLimitError,
    WaitTimeoutError,
)
from queue_service.sdk import operations
from tests.support.runs import files_in, requests_in
from tests.support.service import eventually, simulated

NO_FILE = {"input_file_id": "file-none", "endpoint": "any"}
ASKED = {"prompt": "{{ word }}", "max_tokens": 10, "ignore_eos": True}


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def words(count):
    return pyarrow.table({"word": [f"word {n}" for n in range(count)]})


def test_a_spent_budget_is_named_by_a_wait_and_leaves_nothing_of_a_job(
    new_service, monkeypatch, caplog
):
    tenants = {"default": {"budget": {"tokens": 5}}}
    models = [simulated(), simulated("held")]
    service = new_service(models=models, default_model="chat", tenants=tenants)
    client = service.client
    client.pause(model="held")
    held = client.submit("Hi", model="held")
    client.run("Hi", max_tokens=10, ignore_eos=True)
    eventually(lambda: service.http.post("/v1/batches", json=NO_FILE).status_code == 429)

    with pytest.raises(WaitTimeoutError, match="spent its budget"):
        held.result(0)
    monkeypatch.setattr(operations, "_WAIT_SECONDS", 0.01)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(held.wait)
        try:
            eventually(lambda: "spent its budget" in caplog.text)
        finally:
            held.cancel()
        assert waiting.result().status == "cancelled"

    job = client.job(words(3), **ASKED)
    for step in (job.run, job.estimate):
        with pytest.raises(BudgetSpentError, match="Run the job again"):
            step()
    assert files_in(service) == []


def test_a_rate_that_outlasts_the_retries_is_raised_at_once_with_its_delay(new_service):
    service = new_service(without=["replicas", "batches"], tenants={"default": {"rate": "1/day"}})
    with Client(service.url, retry_for=3600) as client, pytest.raises(RateLimitError) as caught:
        client.submit("Hi")
        client.submit("Hi")
    assert 80_000 < pickle.loads(pickle.dumps(caught.value)).retry_after <= 86_400
    assert f"{caught.value.retry_after:,.0f} s" in str(caught.value)


def test_an_estimate_allows_for_the_rate_and_the_budget(new_service, capsys):
    tenants = {"default": {"rate": "24/day", "budget": {"tokens": 200}}, "another": {}}
    job = new_service(tenants=tenants).client.job(words(32), **ASKED)
    estimate = job.estimate()
    assert (estimate.requests, estimate.seconds) == (24, 12 * 3600)
    assert "which is too little" in capsys.readouterr().err


def test_a_table_keeps_its_answers_when_its_key_is_replaced(new_service):
    service = new_service(auth="keys")
    old = service.client.create_key("default")
    client = service.client_with(old.key)
    client.run(words(2), **ASKED)
    service.client.revoke_key(old.id)
    eventually(lambda: service.http_with(old.key).get("/v1/models").status_code == 401)
    with pytest.raises(AuthenticationError) as caught:
        client.run(words(3), **ASKED)
    [journal] = re.findall("journal='(.*)'", str(caught.value))
    service.client.run(words(3), journal=journal, **ASKED)
    assert requests_in(service) == 3
