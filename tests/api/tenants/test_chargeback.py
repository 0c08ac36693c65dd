"""Usage by key and by metadata."""

import csv
import io
import json

import pytest

from queue_service import InvalidRequestError
from queue_service.ledger.queue import usage
from tests.support import outside_client
from tests.support.service import eventually

TEN = {"max_tokens": 10, "ignore_eos": True}
BODY = {"messages": [{"role": "user", "content": "Hi"}]} | TEN


def test_usage_adds_up_by_key_and_project_before_and_after_it_is_booked(service, new_team):
    first = new_team(name="=1+1")
    second = new_team(first.name)
    service.stop("upkeep")
    for team, project in [(first, "atlas"), (first, "atlas"), (first, None), (second, 'é,"\n@')]:
        done = team.client.run("Hi", metadata={"project": project}, **TEN)
    second.client.get(done.id).erase()
    query = {
        "month": f"{done.finished_at:%Y-%m}",
        "by": "key,metadata.project",
        "tenant": first.name,
    }
    expected = {
        (first.key.id, "'=1+1", "atlas", "20", "0.00001"),
        (first.key.id, "'=1+1", "", "10", "0.000005"),
        (second.key.id, "", 'é," @', "10", "0.000005"),
    }
    for _ in range(2):
        rows = csv.DictReader(io.StringIO(service.client.usage_csv(**query)))
        names = ("key", "key_name", "metadata.project", "output_tokens", "cost")
        assert {tuple(map(row.get, names)) for row in rows} == expected
        service.run(usage.roll_up(service.database, service.settings.prices))
    service.start("upkeep")

    params, paged = {"group_by": query["by"], "limit": 1}, []
    while params.get("after", True):
        page = first.http.get("/v1/usage", params=params).json()
        paged += page["data"]
        params["after"] = page["next"]
    assert paged == first.client.usage(**query)["data"]
    assert new_team().client.usage(by=query["by"])["data"] == []
    assert first.client.usage(month="2020-02")["until"].startswith("2020-03-01T00")


def test_a_batch_is_charged_to_its_key_and_metadata_and_kafka_to_no_key(service, new_team):
    team, kafka = new_team(), service.settings.kafka
    lines = [
        {"custom_id": "a", "body": BODY},
        {"custom_id": "b", "body": BODY, "metadata": {"project": "own"}},
    ]
    content = "\n".join(map(json.dumps, lines))
    file = team.http.post("/v1/files", data={"purpose": "batch"}, files={"file": content}).json()
    team.http.post(
        "/v1/batches",
        json={"input_file_id": file["id"], "endpoint": "any", "metadata": {"project": "bulk"}},
    )
    outside_client.produce(kafka, kafka.requests_topic, [BODY | {"metadata": {"project": "feed"}}])

    def charged(tenant):
        groups = service.client.usage(by=["key", "metadata.project"], tenant=tenant)["data"]
        return [(group["key"], group["metadata"]["project"], group["on_time"]) for group in groups]

    eventually(lambda: charged(team.name) == [(team.key.id, "bulk", 1), (team.key.id, "own", 1)])
    eventually(lambda: charged("default") == [(None, "feed", 0)])


@pytest.mark.parametrize(
    ("query", "said"),
    [
        ({"by": "metadata.colour"}, "usage_metadata has: project, team, cost_center"),
        ({"month": "2026-13"}, "month: must be a month"),
        ({"month": "2026-12", "since": "2026-12-02"}, "either"),
    ],
)
def test_a_bad_query_is_explained(service, query, said):
    with pytest.raises(InvalidRequestError, match=said):
        service.client.usage(**query)
