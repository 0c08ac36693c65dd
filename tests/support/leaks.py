"""Send marked traffic through every kind of failure, so a test can search the logs for leaks."""

import base64
import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import asyncpg
import httpx

from queue_service import Client
from tests.support.dev_process import eventually
from tests.support.fixtures import execute, run
from tests.support.receiver import Receiver
from tests.support.service import closed_port

MARK = "zqprivate"
"""Put in every prompt, label, URL token and engine key."""

LISTED_SECRET = "whsec_" + base64.b64encode(b"the secret in the settings").decode()


def settings(engine_url):
    faults = {"kill_marker": "KILL", "passing_marker": "FAULT"}
    return {
        "auth": "keys",
        "webhooks": {"allow_private": ["127.0.0.1"], "first_retry": 0.05, "give_up_after": 0.5},
        "workers": {"first_retry": 0.05, "max_faults": 2},
        "tenants": {"listed": {"webhook_secrets": [LISTED_SECRET]}},
        "default_model": "chat",
        "models": [
            {
                "name": "chat",
                "engine": {"type": "simulated", "args": {"token_seconds": 0, "faults": faults}},
            },
            {"name": "echo", "engine": {"type": "openai", "base_url": engine_url, "api_key": MARK}},
        ],
    }


class _Echo(BaseHTTPRequestHandler):
    def do_GET(self):
        self._reply(200, {"data": [{"id": "echo"}]})

    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"])).decode()
        quote = f"{body} {self.headers['authorization']}"
        if MARK not in body:  # A replica's test of its engine.
            choice = {"index": 0, "delta": {"content": "Hi"}, "finish_reason": "stop"}
            events = f"data: {json.dumps({'choices': [choice]})}\n\ndata: [DONE]\n\n"
            self._send(200, "text/event-stream", events.encode())
        elif "GARBLE" in body:
            self._reply(200, [quote])
        else:
            self._reply(400 if "REFUSE" in body else 500, {"error": {"message": quote}})

    def _reply(self, status, document):
        self._send(status, "application/json", json.dumps(document).encode())

    def _send(self, status, kind, data):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def echoing_engine():
    """The URL of a server whose errors quote the request, as those of real engines do."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Echo) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1"
        server.shutdown()


class Traffic:
    """Triggers each failure and waits for it. `private` collects the text that no log may hold."""

    def __init__(self, dev, key):
        self._dev, self._key = dev, key
        self.private = {MARK, key[3:], LISTED_SECRET[6:]}

    def run(self):
        url, headers = self._dev.facts["url"], {"Authorization": f"Bearer {self._key}"}
        with (
            Client(url, self._key) as self._client,
            httpx.Client(base_url=url, headers=headers, timeout=60) as self._http,
        ):
            self._refusals()
            self._engine_errors()
            self._failed_webhooks()
            self._unexpected_errors()
            self._wrong_password()

    def _submit(self, word="", **fields):
        return self._client.submit(f"{MARK} {word}", custom_id=MARK, metadata={MARK: 1}, **fields)

    def _await_log(self, name, words):
        eventually(lambda: words in (self._dev.data / f"logs/{name}.log").read_text(), seconds=30)

    def _sql(self, statement):
        run(execute(self._dev.facts["postgres"], statement))

    def _refusals(self):
        wrong = {"Authorization": f"Bearer qs_{MARK:a<43}"}
        replies = [
            self._http.post("/v1/requests", content=f'{{"prompt": "{MARK}'),
            self._http.post("/v1/requests", json={"prompt": MARK, "model": MARK}),
            self._http.get(f"/v1/requests?token={MARK}", headers=wrong),
        ]
        assert [reply.status_code for reply in replies] == [400, 404, 401]

    def _engine_errors(self):
        handles = [self._submit(word) for word in ("KILL", "FAULT")]
        handles += [self._submit(word, model="echo") for word in ("", "REFUSE", "GARBLE")]
        assert {handle.wait(30).status for handle in handles} == {"failed"}

    def _failed_webhooks(self):
        with closed_port() as closed, contextlib.closing(Receiver([500])) as receiver:
            for port in (closed, receiver.port):
                url = f"http://{MARK}:{MARK}@127.0.0.1:{port}/{MARK}?token={MARK}"
                self.private.add(self._submit(webhook=url, max_tokens=4).result(60).text.strip())
                self._await_log("workers", f" 127.0.0.1:{port}'")
            self._await_log("workers", "a webhook is given up")
        self.private.add(self._client.webhook_secret()[6:])

    def _unexpected_errors(self):
        """Postgres refuses rows, in errors that quote them."""
        with self._refusing("webhook_secrets"):
            assert self._http.post("/v1/webhooks/secrets/rotate").status_code == 500
            self._await_log("api", "CheckViolationError")
        with self._refusing("requests"):
            handle = self._submit("late", max_tokens=4)
            self._await_log("workers", "CheckViolationError")
        self.private.add(handle.result(60).text.strip())

    @contextlib.contextmanager
    def _refusing(self, table):
        self._sql(f"ALTER TABLE ledger.{table} ADD CONSTRAINT nothing CHECK (false) NOT VALID")
        try:
            yield
        finally:
            self._sql(f"ALTER TABLE ledger.{table} DROP CONSTRAINT nothing")

    def _wrong_password(self):
        async def lock_out():
            kept = await asyncpg.connect(self._dev.facts["postgres"])
            old = await kept.fetchval("SELECT rolpassword FROM pg_authid WHERE rolname = user")
            try:
                await kept.execute("ALTER ROLE postgres PASSWORD NULL")
                await kept.execute(
                    """SELECT pg_terminate_backend(pid) FROM pg_stat_activity
                       WHERE application_name = 'queue-service'"""
                )
                assert self._http.post("/v1/requests", json={"prompt": MARK}).status_code == 202
                assert self._http.get("/v1/requests").status_code == 503
                self._await_log("postgres", "password authentication failed")
                self._await_log("workers", "password authentication failed")
            finally:
                await kept.execute(f"ALTER ROLE postgres PASSWORD '{old}'")
                await kept.close()

        run(lock_out())
