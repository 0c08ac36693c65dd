"""An engine that a test drives by hand, and the steps that tests of a replica share."""

import asyncio

from queue_service.consumers.replica.replica import Replica
from queue_service.engines.protocol import Answer, BadRequestError, Load
from tests.support.service import eventually

TEST_PROMPT = "Hi"


class HeldEngine:
    """Each attempt yields what the test says, by its prompt. The replica's test is answered."""

    def __init__(self, slots=None, revision="held"):
        self.slots = slots
        self.revision = revision
        self.running = {}
        self.attempts = []
        self.starts = 0
        self.polls = 0
        self.reports_progress = False
        self.answers_tests = True
        self.other_routes = BadRequestError("unsupported_endpoint", "Only chat.")

    async def start(self):
        self.starts += 1

    async def stop(self):
        pass

    async def load(self):
        self.polls += 1
        return Load(len(self.running), 0, progress=self.polls if self.reports_progress else None)

    async def run(self, attempt):
        if "messages" not in attempt.body:
            raise self.other_routes
        self.attempts.append(attempt)
        prompt = attempt.body["messages"][0]["content"]
        if prompt == TEST_PROMPT and self.answers_tests:
            yield Answer({})
            return
        self._loop = asyncio.get_running_loop()
        events = self.running[prompt] = asyncio.Queue()
        try:
            while not isinstance(event := await events.get(), Exception):
                yield event
                if isinstance(event, Answer):
                    return
                events.task_done()
            raise event
        finally:
            del self.running[prompt]

    def say(self, prompt, *events):
        """Return once the replica has taken the events."""
        waiting = self._send(prompt, events)
        asyncio.run_coroutine_threadsafe(waiting.join(), self._loop).result(30)

    def end(self, prompt, outcome="done"):
        if isinstance(outcome, str):
            outcome = {"choices": [{"message": {"content": outcome}}]}
        waiting = self._send(prompt, [Answer(outcome) if isinstance(outcome, dict) else outcome])
        eventually(lambda: self.running.get(prompt) is not waiting)

    def attempts_at(self, prompt):
        return [a for a in self.attempts if a.body["messages"][0]["content"] == prompt]

    def _send(self, prompt, events):
        waiting = eventually(lambda: self.running.get(prompt))
        for event in events:
            self._loop.call_soon_threadsafe(waiting.put_nowait, event)
        return waiting


def add_replica(service, engine, name="held", database=None, **changes):
    model = service.settings.models[0].model_copy(update=changes)
    database = database or service.database
    service.add(name, Replica(service.settings, database, model, name, lambda _: engine))
    return engine


def queue_up(service, *prompts, **fields):
    """One at a time, so that the order in the queue is known."""
    handles = []
    for prompt in prompts:
        handles.append(service.client.submit(prompt, **fields))
        eventually(lambda: handles[-1].status().status != "pending")
    return handles


def holds(engine, prompts):
    return eventually(lambda: set(engine.running) == set(prompts))
