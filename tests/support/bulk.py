"""A tenant with its own key and clients, for the tests of bulk actions."""

from datetime import UTC, datetime

from typer.testing import CliRunner

from queue_service.acceptance.rules import Arrival, accept
from queue_service.cli import app
from queue_service.ledger.queue import admission
from queue_service.protocol import ids


class Tenant:
    def __init__(self, service, name):
        self.service, self.name, self.key = service, name, service.new_key(name)
        self.http, self.client = service.http_with(self.key), service.client_with(self.key)

    def submit(self, count=1, **fields):
        reply = self.http.post("/v1/requests", json=[{"prompt": "Hi"} | fields] * count)
        return [item["id"] for item in reply.json()["data"]]

    def admit(self, count=1, batch=None, **fields):
        """Write requests straight to the ledger, so that their order is known."""
        arrivals = [
            Arrival(self.name, datetime.now(UTC), ids.fresh(), batch_id=batch) for _ in range(count)
        ]
        made = [accept({"prompt": "Hi"} | fields, a, self.service.settings) for a in arrivals]
        self.service.run(admission.admit(self.service.database, made, {}))
        return [request.id for request in made]

    def post(self, action, **order):
        return self.http.post(f"/v1/requests/{action}", json=order)

    def listed(self, **selector):
        return [status.id for status in self.client.list(**selector)][::-1]

    def retries(self):
        self.client.cancel(all=True, dry_run=True)  # Passes the barrier.
        return [status for status in self.client.list() if status.retry_of][::-1]

    def command(self, *arguments, typed=None):
        given = [*arguments, "--url", self.service.url, "--api-key", self.key]
        return CliRunner().invoke(app, given, input=typed, catch_exceptions=False).stdout
