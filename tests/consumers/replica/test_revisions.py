import shutil

import pytest

from queue_service.consumers.replica.replica import Replica
from queue_service.ledger.fleet import revisions
from tests.support.attempts import STAND_IN
from tests.support.service import eventually

FILES = {"config.json": "{}", "tokenizer.json": "{}"}


@pytest.mark.long
def test_a_node_that_joins_after_a_push_loads_the_pools_commit(new_service, empty_hub):
    def revision_of(name, model):
        service.add(name, Replica(service.settings, service.database, model, name))
        ready = "SELECT revision FROM ledger.replicas WHERE name = $1 AND state = 'ready'"
        return eventually(lambda: service.sql(ready, name), 60)[0][0]

    engine = {"type": "vllm", "command": list(STAND_IN)}
    service = new_service(
        without=["replicas"], models=[{"name": "chat", "weights": "org/name", "engine": engine}]
    )
    [model] = service.settings.models
    old = empty_hub.publish("org/name", FILES | {"model.safetensors": "old"})
    assert revision_of("first", model) == old
    new = empty_hub.publish("org/name", FILES | {"model.safetensors": "new"})
    shutil.rmtree(empty_hub.cache)
    assert revision_of("joined", model) == old
    assert revision_of("rolled", model.model_copy(update={"revision": new})) == new


async def test_of_two_replicas_that_choose_at_once_the_first_wins(database):
    key = revisions.Key("chat", "org/name", "main")
    assert [await revisions.pin(database, key, commit) for commit in "ab"] == ["a", "a"]
    assert await revisions.read(database, key._replace(revision="v2")) is None
