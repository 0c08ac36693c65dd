import asyncio
import http.server
import json
import secrets
import threading
from urllib.parse import urlsplit

import asyncpg
import pytest
from aiokafka.admin import AIOKafkaAdminClient, NewTopic

from benchmarks.pgbouncer import Pooler
from queue_service.kafka.topics import OffsetClient
from queue_service.ledger.fleet import settings_problems
from queue_service.ledger.fleet.fleet import leadership
from queue_service.settings import parse_settings
from queue_service.settings.live import LiveSettings
from queue_service.tools.doctor import node_probe, pools
from queue_service.tools.doctor.engine_server import check_server
from queue_service.tools.doctor.files import check_files
from queue_service.tools.doctor.findings import collect, ok
from queue_service.tools.doctor.kafka import check_kafka
from queue_service.tools.doctor.postgres import check_postgres
from queue_service.tools.doctor.runner import check_all
from queue_service.tools.doctor.settings import check_settings
from tests.support.attempts import until
from tests.support.doctor import examine, said
from tests.support.fixtures import execute
from tests.support.service import closed_port, simulated

KEY = "sk-a-very-secret-key"


async def of_postgres(url, direct_url=None, **document):
    postgres = {"url": url, "direct_url": direct_url}
    return await examine(check_postgres(parse_settings({"postgres": postgres, **document})))


@pytest.fixture
def web():
    """Lists two models, has no bucket called `lost`, and repeats a key that it is given."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            status, body = 404, "<Code>NoSuchKey</Code>"
            if self.path.startswith("/lost/"):
                body = "<Code>NoSuchBucket</Code>"
            elif KEY in (key := self.headers.get("Authorization", "")):
                status, body = 200, json.dumps({"data": [{"id": key}]})
            elif self.path == "/v1/models":
                status, body = 200, json.dumps({"data": [{"id": "org/chat"}, {"id": "other"}]})
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body.encode())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


async def test_a_check_that_hangs_or_crashes_keeps_what_it_found():
    async def check(then):
        yield ok("first", "Fine.")
        await then()

    first, late = await collect("slow", check(asyncio.Event().wait), 0.01)
    assert (first.status, late.status, late.check) == ("ok", "failed", "slow")
    first, crash = await collect("broken", check(lambda: 1 / 0), 30)
    assert (first.status, crash.status) == ("ok", "failed")
    assert "ZeroDivisionError" in crash.message
    assert "log for broken" in crash.remedy


async def test_every_dependency_that_is_down_is_named_and_no_secret_is(web):
    with closed_port() as port:
        place = f"127.0.0.1:{port}"
        document = {
            "kafka": {"bootstrap_servers": place},
            "postgres": {"url": f"postgresql://me:{KEY}@{place}/db"},
            "ray": {"address": place},
            "files": {"url": f"file://{__file__}/files"},
            "models": [
                {"name": "chat", "engine": {"type": "openai", "base_url": url, "api_key": KEY}}
                for url in (f"http://{place}/v1", f"{web}/v1")
            ],
        }
        findings = await check_all(parse_settings(document), pytest.fail)
    assert said(findings, "failed").keys() == {"kafka", "postgres", "ray", "files", "engine.server"}
    assert all(each.remedy for each in findings if each.status == "failed")
    assert "Bearer [secret]" in said(findings, "ok")["engine.server"]
    assert KEY not in repr(findings)


async def test_having_no_settings_is_a_warning():
    findings = await examine(check_settings(parse_settings({}), is_dev=False))
    assert "--config" in said(findings, "warning")["settings"]


async def test_valid_but_risky_settings_are_warnings():
    idle = {"name": "idle", "weights": "w", "engine": "vllm", "replicas": 0}
    settings = parse_settings({"auth": "none", "models": [simulated(), idle]})
    warnings = said(await examine(check_settings(settings, is_dev=False)), "warning")
    assert "auth: keys" in warnings["settings.auth"]
    for remedy in ("default_model", "replicas.max", "`accelerator`"):
        assert remedy in warnings["settings.models"]


@pytest.mark.parametrize(("name", "status"), [("chat", "ok"), ("third", "warning")])
async def test_a_server_must_have_the_model(web, name, status):
    model = {"name": name, "engine": {"type": "openai", "base_url": f"{web}/v1"}}
    (finding,) = await examine(check_server(parse_settings({"models": [model]}).models[0]))
    assert (finding.status, "org/chat, other" in finding.message) == (status, True)


async def test_an_adapter_must_be_on_the_server_or_on_the_nodes(web, tmp_path):
    folder = str(tmp_path / "unmounted/law")
    engine = {"type": "openai", "base_url": f"{web}/v1"}
    remote = {"name": "chat", "engine": engine, "adapters": {"a": "other", "sql": "sql-v2"}}
    local = {"name": "own", "weights": "a/b", "adapters": {"law": folder}}
    settings = parse_settings({"models": [remote, local]})
    on_server = await examine(check_server(settings.models[0]))
    assert "adapter 'sql'" in said(on_server, "failed")["engine.server"]
    cluster = pools.ClusterNodes({"n": "node"}, ["n"], [pools.PoolNodes(["n"])] * 2, may_grow=False)
    reports = {"n": node_probe.find_all(pools.all_needs(settings))}
    assert folder in said(pools.check_nodes(settings, cluster, reports), "failed")["engine.nodes"]


@pytest.mark.parametrize(("bucket", "status"), [("there", "ok"), ("lost", "failed")])
async def test_a_bucket_must_exist(web, bucket, status):
    options = {"endpoint": web, "access_key_id": "id", "secret_access_key": "key", "region": "r"}
    files = parse_settings({"files": {"url": f"s3://{bucket}", "options": options}}).files
    assert [finding.status for finding in await examine(check_files(files))] == [status]


async def test_missing_or_misconfigured_topics_are_reported_and_not_changed(kafka_servers):
    prefix = f"t{secrets.token_hex(6)}"
    unfit = {"max.message.bytes": "1000", "cleanup.policy": "compact"}
    admin = AIOKafkaAdminClient(bootstrap_servers=kafka_servers)
    await admin.start()
    await admin.create_topics([NewTopic(f"{prefix}.accepted", 1, 1, topic_configs=unfit)])
    await admin.close()
    kafka = {"bootstrap_servers": kafka_servers, "topic_prefix": prefix}
    settings = parse_settings({"kafka": kafka, "sources": [{"topic": f"{prefix}-source"}]})
    monitor = OffsetClient(settings.kafka, settings.kafka.topics)
    while len(await monitor.missing()) == 5:
        await asyncio.sleep(0.02)

    findings = await examine(check_kafka(settings, is_dev=False))

    assert said(findings, "failed").keys() == {"kafka.topics"}
    assert f"{prefix}.results" in said(findings, "failed")["kafka.topics"]
    warnings = said(findings, "warning")
    assert f"{prefix}-source" in warnings["kafka.topics"]
    assert "One lost disk" in warnings["kafka.replication"]
    assert "max.message.bytes" in warnings["kafka.records"]
    assert "cleanup.policy" in warnings["kafka.records"]
    assert len(await monitor.missing()) == 4
    await monitor.close()


async def test_a_healthy_ledger_warns_only_until_it_has_a_leader(ledger_url, database):
    findings = await of_postgres(ledger_url)
    assert (said(findings, "failed"), list(said(findings, "warning"))) == ({}, ["workers"])
    async with leadership(database, pytest.fail):
        assert {finding.status for finding in await of_postgres(ledger_url)} == {"ok"}


async def test_a_settings_file_that_a_process_cannot_follow_is_a_warning(ledger_url, database):
    live = LiveSettings(parse_settings({}))
    live.problem = "The change to `kafka` needs a restart."
    following = asyncio.create_task(settings_problems.follow_settings(live, database, "api"))
    try:
        await until(lambda: settings_problems.read(database))
        assert live.problem in said(await of_postgres(ledger_url), "warning")["settings.live"]
    finally:
        following.cancel()
        await asyncio.wait([following])


async def test_a_ledger_that_is_missing_or_old_needs_migrate(new_database, ledger_url):
    await execute(ledger_url, "UPDATE ledger.alembic_version SET version_num = '0001'")
    for url in (await asyncio.to_thread(new_database), ledger_url):
        assert "migrate" in said(await of_postgres(url), "failed")["postgres.migrations"]


async def test_a_role_is_told_which_rights_it_lacks(ledger_url):
    role, parts = f"r{secrets.token_hex(6)}", urlsplit(ledger_url)
    url = parts._replace(netloc=f"{role}:pw@{parts.hostname}:{parts.port}").geturl()

    async def lacking_after(*statements):
        for statement in statements:
            await execute(ledger_url, statement)
        return said(await of_postgres(url), "failed")

    assert (await lacking_after(f"CREATE ROLE {role} LOGIN PASSWORD 'pw'")).keys() == {
        "postgres.privileges"
    }
    assert not await lacking_after(
        f"GRANT USAGE ON SCHEMA ledger TO {role}",
        f"GRANT USAGE ON ALL SEQUENCES IN SCHEMA ledger TO {role}",
        f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA ledger TO {role}",
    )
    lacking = await lacking_after(f"REVOKE DELETE ON ledger.queue FROM {role}")
    assert "lacks rights on ledger.queue." in lacking["postgres.privileges"]


async def test_risks_in_postgres_are_warnings(ledger_url, monkeypatch):
    monkeypatch.setattr("queue_service.ledger.stats.health.LONG_TRANSACTION_SECONDS", 1e-6)
    name = urlsplit(ledger_url).path[1:]
    await execute(ledger_url, f"ALTER DATABASE {name} SET synchronous_commit = off")
    report = await asyncpg.connect(ledger_url)
    await report.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; TABLE ledger.flows")
    findings = await of_postgres(ledger_url, models=[simulated() | {"replicas": 100}])
    warnings = said(findings, "warning")
    assert not said(findings, "failed")
    assert "synchronous_commit" in warnings["postgres.durability"]
    assert "max_connections" in warnings["postgres.connections"]
    assert f"({report.get_server_pid()})" in warnings["postgres.transactions"]
    await report.close()


async def test_a_pooler_needs_a_direct_url_to_the_same_database(
    postgres_url, ledger_url, monkeypatch
):
    with Pooler(postgres_url) as pooler:
        url = pooler.before(ledger_url)
        findings = await of_postgres(url, ledger_url)
        assert not said(findings, "failed")
        assert "through a pooler" in said(findings, "ok")["postgres"]
        assert (
            "Set postgres.direct_url" in said(await of_postgres(url), "failed")["postgres.listen"]
        )
        monkeypatch.setattr("queue_service.tools.doctor.postgres._SIGNAL_SECONDS", 0.2)
        mismatched = await of_postgres(url, postgres_url)
        assert "same database" in said(mismatched, "failed")["postgres.listen"]
