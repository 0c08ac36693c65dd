"""A Postgres that answers, and refuses, is not called unavailable."""

import contextlib
import secrets
from urllib.parse import urlsplit

import pytest

from queue_service.ledger.db.database import LedgerRefusedError
from queue_service.protocol import ids
from queue_service.settings import parse_settings
from tests.support.fixtures import execute, run
from tests.support.service import Service, eventually

ONLY_THE_API = ["intake", "delivery", "upkeep", "batches", "replicas"]
GRANTS = """
    CREATE ROLE {role} LOGIN PASSWORD 'right'; GRANT USAGE ON SCHEMA ledger TO {role};
    GRANT ALL ON ALL TABLES IN SCHEMA ledger TO {role};
    GRANT ALL ON ALL SEQUENCES IN SCHEMA ledger TO {role}
"""


@pytest.fixture(scope="module")
def shared(new_document):
    return new_document()


@pytest.fixture
def spoilt(shared, ledger_url):
    """Start an API as a role of its own, after the admin has run a statement."""
    role, parts = f"role_{secrets.token_hex(4)}", urlsplit(ledger_url)

    def as_admin(statements):
        for statement in statements.format(role=role).split(";"):
            run(execute(ledger_url, statement))

    with contextlib.ExitStack() as stack:

        def start(statement, path=parts.path):
            as_admin(f"{GRANTS}; {statement}")
            netloc = f"{role}:right@{parts.netloc.rpartition('@')[2]}"
            postgres = {"url": parts._replace(netloc=netloc, path=path).geturl()}
            settings = parse_settings(shared | {"postgres": postgres})
            service = Service(settings, ONLY_THE_API)
            service.as_admin, service.role = as_admin, role
            return stack.enter_context(contextlib.closing(service))

        yield start


@pytest.mark.parametrize(
    ("statement", "changes", "said"),
    [
        (
            "REVOKE USAGE ON SCHEMA ledger FROM {role}",
            {},
            "has not granted the service a privilege",
        ),
        ("ALTER ROLE {role} PASSWORD 'other'", {}, "refuses the service's user or password"),
        ("SELECT", {"path": "/absent"}, "has no database"),
        ("DROP SCHEMA ledger CASCADE", {}, "queue-service migrate"),
        ("ALTER ROLE {role} CONNECTION LIMIT 0", {}, "no connection left"),
    ],
)
def test_a_caller_hears_the_cause_without_the_role_and_submits_go_on(
    spoilt, statement, changes, said
):
    service = spoilt(statement, **changes)
    for path in ("/v1/requests", f"/v1/requests/{ids.fresh()}/events", "/readyz", "/v1/fleet"):
        reply = service.http.get(path)
        assert reply.status_code == 503
        assert said in reply.text
        assert "is unavailable" not in reply.text
        assert path == "/v1/fleet" or service.role not in reply.text
    keyed = {"prompt": "Hi", "idempotency_key": "k"}
    assert service.http.post("/v1/requests", json=keyed).status_code == 202


def test_status_names_a_grant_that_only_workers_miss_and_work_goes_on_once_it_is_given(spoilt):
    service = spoilt("REVOKE INSERT ON ledger.queue FROM {role}")
    service.start("intake")
    handle = service.client.submit("Hi")
    assert f"{service.role} lacks rights on ledger.queue." in service.client.fleet()["problems"][0]
    service.as_admin("GRANT INSERT ON ledger.queue TO {role}")
    eventually(lambda: handle.status().status == "queued")
    assert "lacks rights" not in str(service.client.fleet()["problems"])


def test_a_read_only_postgres_is_named(spoilt):
    service = spoilt("ALTER ROLE {role} SET default_transaction_read_only = on")
    assert "read-only" in service.client.fleet()["problems"][0]
    assert "read-only" in service.http.post("/v1/pause", json={"all": True}).text


async def test_a_full_disk_is_named(database):
    with pytest.raises(LedgerRefusedError, match="disk is full"):
        await database.fetch("DO $$ BEGIN RAISE disk_full; END $$")
