"""Several replicas on one `openai` server: only what fails alone on the server is blamed."""

import asyncio

import pytest
from aiohttp import web

from queue_service.consumers.replica.replica import Replica
from queue_service.engines.protocol import TransientError
from tests.support.held_engine import HeldEngine, add_replica, holds, queue_up
from tests.support.service import eventually


class FragileServer:
    """A poison breaks every connection, as a crash does. The server is back at once."""

    def __init__(self):
        self.crashes = 0
        self._open = set()

    async def start(self):
        app = web.Application()
        app.router.add_post("/v1/chat/completions", self._chat)
        self.runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
        await self.runner.setup()
        await web.TCPSite(self.runner, "127.0.0.1", 0).start()
        return f"http://127.0.0.1:{self.runner.addresses[0][1]}/v1"

    async def _chat(self, request):
        self._open.add(transport := request.transport)
        try:
            prompt = (await request.json())["messages"][0]["content"]
            await asyncio.sleep({"poison": 0.02, "Hi": 0}.get(prompt, 0.06))
            if prompt == "poison":
                self.crashes += 1
                for each in self._open:
                    each.abort()
            choice = {"index": 0, "message": {"content": prompt}, "finish_reason": "stop"}
            return web.json_response({"choices": [choice]})
        finally:
            self._open.discard(transport)


@pytest.fixture
def server(service):
    fragile = FragileServer()
    fragile.url = service.run(fragile.start())
    yield fragile
    service.run(fragile.runner.cleanup())


def remote(name, url="http://127.0.0.1:1/v1"):
    return {"name": name, "engine": {"type": "openai", "base_url": url}}


@pytest.mark.parametrize("names", [("chat", "chat"), ("chat", "other")])
@pytest.mark.long
def test_only_the_poison_fails_in_every_round(new_service, server, names):
    models = [remote(name, server.url) for name in dict.fromkeys(names)]
    service = new_service(["replicas"], models=models, workers={"max_faults": 1, "lease": 10})
    for index, model in enumerate((service.settings.models * 2)[:2]):
        service.add(f"r{index}", Replica(service.settings, service.database, model, f"r{index}"))
    for place in (0, 17, 30, 59):
        prompts = ["poison" if i == place else str(i) for i in range(60)]
        documents = [{"prompt": p, "model": names[i % 2]} for i, p in enumerate(prompts)]
        accepted = service.http.post("/v1/requests", json=documents).json()["data"]
        ended = [service.client.get(status["id"]).wait(60) for status in accepted]
        assert [status.text or status.error.code for status in ended] == [
            "engine_error" if prompt == "poison" else prompt for prompt in prompts
        ]
    assert server.crashes >= 4 * 3


@pytest.fixture
def pair(new_service):
    """Two models on one server. `suspect` has used up its retries, and `long` is still running."""
    models = [remote("chat"), remote("other", "http://localhost:1/v1/")]
    service = new_service(["replicas"], models=models, workers={"max_faults": 1})
    first, second = add_replica(service, HeldEngine(), "first"), HeldEngine()
    other = service.settings.models[1]
    service.add("second", Replica(service.settings, service.database, other, "2", lambda _: second))
    queue_up(service, "long", model="other")
    [suspect] = queue_up(service, "suspect", model="chat")
    assert holds(second, ["long"])
    first.end("suspect", TransientError("It broke."))
    eventually(lambda: service.sql("SELECT FROM ledger.replicas WHERE ticket IS NOT NULL"))
    return service, first, second, suspect


def test_a_suspect_is_tried_only_while_the_other_replica_runs_nothing(pair):
    service, first, second, suspect = pair
    assert not first.running
    second.end("long")
    assert holds(first, ["suspect"])
    [later] = queue_up(service, "later", model="other")
    polls = second.polls
    eventually(lambda: second.polls > polls)
    assert later.status().status == "queued"
    first.end("suspect", TransientError("It broke."))
    second.end("later")
    first.end("suspect", TransientError("It broke."))
    assert (suspect.wait(30).error.code, suspect.status().attempts) == ("engine_error", 3)


def test_one_crash_from_elsewhere_while_it_runs_alone_does_not_fail_a_request(pair):
    service, first, _, suspect = pair
    service.stop("second")
    first.end("suspect", TransientError("Somebody else crashed the server."))
    first.end("suspect")
    assert suspect.result(30).attempts == 3


def test_the_server_is_free_again_when_the_replica_that_had_it_is_gone(pair):
    service, first, second, _ = pair
    second.end("long")
    assert holds(first, ["suspect"])
    queue_up(service, "later", model="other")
    service.stop("first")
    assert holds(second, ["later"])
