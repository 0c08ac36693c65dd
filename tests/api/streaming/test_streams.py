"""A request's events, from any API process: no gap and no repeat, whatever happens meanwhile."""

import asyncio
import contextlib
import socket
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

from queue_service import (
    AsyncClient,
    NotFoundError,
    RequestFailedError,
    StreamResetError,
    UnavailableError,
    WaitTimeoutError,
)
from queue_service.api.http import connections
from queue_service.api.streaming import poller, streams
from queue_service.cli.printing import print_stream
from queue_service.engines.protocol import BadRequestError, Delta, EngineDeadError, Restart
from queue_service.ledger.queue import watches
from queue_service.protocol import ids
from queue_service.sdk.client import Client
from queue_service.settings import parse_settings
from tests.support.held_engine import HeldEngine, add_replica, queue_up
from tests.support.relay import Relay
from tests.support.service import Service, closed_port, eventually, simulated
from tests.support.streams import (
    another_api,
    kinds,
    lose_replica,
    read_all,
    read_until,
    text_of,
    watch,
)


@pytest.fixture(scope="module")
def service(new_document):
    """Only a watch makes it save a running answer."""
    models = [simulated(), simulated("live", token_seconds=0.01), simulated("unserved")]
    document = new_document(models=models, default_model="chat", workers={"checkpoint": 3600})
    with contextlib.closing(Service(parse_settings(document))) as shared:
        shared.stop("chat")
        shared.stop("unserved")
        yield shared


@pytest.fixture(scope="module")
def other(service):
    with another_api(service) as api:
        yield api


def test_a_stream_goes_from_pending_to_done_and_on_from_every_id(service, other, engine):
    service.stop("intake")
    handle = service.client.submit("a")
    pieces = ["one\0", "\r\n\ndata: x\n\n", "\u2028\x85é", "😀"]
    with watch(service.http, handle.id) as events:
        seen = [next(events)]
        service.start("intake")
        for count, piece in enumerate(pieces, 1):
            engine.say("a", Delta(piece, (count,)))
            read_until(events, "".join(pieces[:count]), seen)
        for count, sent in enumerate(seen, 1):
            rest = read_all(other.http, f"/v1/requests/{handle.id}/events?wait=0", sent.id)
            assert text_of(seen[:count] + rest) == "".join(pieces)
            assert "reset" not in kinds(rest)
        engine.end("a", whole := "".join(pieces) + " end")
        seen += events

    states = [sent.data["status"] for sent in seen if sent.event == "status"]
    assert (states[0], states[-1]) == ("pending", "running")
    assert kinds(seen) == ["delta", "done"]
    assert (text_of(seen), seen[-1].data["text"]) == (whole, whole)
    for count, sent in enumerate(seen[:-1], 1):
        rest = read_all(other.http, handle.id, sent.id)
        assert text_of(seen[:count] + rest) == whole
        assert kinds(rest) in (["delta", "done"], ["done"])

    url = f"/v1/requests/{handle.id}/events"
    assert other.http.get(url, headers={"Last-Event-ID": seen[-1].id}).status_code == 204
    assert kinds(read_all(other.http, f"{url}?last_event_id={seen[-2].id}")) == ["done"]
    assert other.http.get(url, params={"last_event_id": "7"}).status_code == 400
    reply = other.http.get(url)
    assert reply.text.splitlines() == reply.text.split("\n")[:-1]
    assert reply.headers["x-accel-buffering"] == "no"


def test_halves_of_a_character_come_out_as_the_result_has_them(service, engine):
    [handle] = queue_up(service, "a")
    with watch(service.http, handle.id) as events:
        engine.say("a", Delta("a\ud83d", (1,)))
        seen = read_until(events, "a", [])
        engine.say("a", Delta("\ude00\udc00b\ud83d", (2,)))
        read_until(events, "a😀\ufffdb", seen)
        engine.end("a", "a\ud83d\ude00\udc00b\ud83d")
        seen += events
    assert kinds(seen) == ["delta", "done"]
    assert text_of(seen) == handle.result(30).text == "a😀\ufffdb\ufffd"


def test_an_answer_that_is_resumed_on_another_replica_goes_on_without_a_reset(service, engine):
    [handle] = queue_up(service, "a")
    with watch(service.http, handle.id) as events:
        engine.say("a", Delta("one", (1,)))
        seen = read_until(events, "one", [])
        successor = lose_replica(service)
        successor.say("a", Delta(" two", (2,)))
        assert successor.attempts_at("a")[0].checkpoint.text == "one"
        read_until(events, "one two", seen)
        successor.end("a", "one two")
        seen += events
    assert (kinds(seen), seen[-1].data["attempts"]) == (["delta", "done"], 2)


@pytest.mark.parametrize("is_replica_lost", [True, False])
@pytest.mark.parametrize(
    ("fields", "kept"), [({"seed": 1}, ""), ({}, "one")], ids=["seeded", "ids stop midway"]
)
def test_text_that_cannot_be_resumed_from_is_streamed_and_then_reset(
    service, other, engine, fields, kept, is_replica_lost
):
    [handle] = queue_up(service, "a", **fields)
    with watch(service.http, handle.id) as events:
        engine.say("a", Delta("one", (1,)), Delta(" two", None), Delta(" three", (3,)))
        seen = read_until(events, "one two three", [])
        stale = seen[-1].id
        if is_replica_lost:
            engine = lose_replica(service)
        else:
            engine.end("a", EngineDeadError("gone"))
        engine.say("a", Delta(" 2", None))
        checkpoint = engine.attempts_at("a")[-1].checkpoint
        assert (checkpoint.text if checkpoint else "") == kept
        read_until(events, f"{kept} 2", seen)
        engine.end("a", f"{kept} 2 3")
        seen += events
    assert (kinds(seen), text_of(seen)) == (["delta", "reset", "delta", "done"], f"{kept} 2 3")
    late = read_all(other.http, handle.id, stale)
    assert (kinds(late), text_of(late)) == (["reset", "delta", "done"], f"{kept} 2 3")


def test_only_a_watched_request_is_saved_and_text_alone_is_no_progress(service, engine):
    watched, _ = queue_up(service, "watched", "unwatched", seed=1)
    engine.say("unwatched", Delta("x", (1,)))
    engine.say("watched", Delta("y", (1,)))
    service.sql("UPDATE ledger.queue SET losses = 1")
    with watch(service.http, watched.id) as events:
        read_until(events, "y", [])
    saved = service.sql("SELECT text, losses FROM ledger.checkpoints JOIN ledger.queue USING (seq)")
    assert [tuple(row) for row in saved] == [(b"y", 1)]

    service.sql("UPDATE ledger.watches SET until = now()")
    service.run(watches.delete_expired(service.database))
    assert service.sql("SELECT FROM ledger.watches") == []


def saved_text(service):
    rows = service.sql("SELECT text FROM ledger.checkpoints ORDER BY part")
    return b"".join(row["text"] for row in rows).decode()


@pytest.mark.parametrize("how", ["restarted", "rerun", "replica lost"])
def test_a_late_client_is_not_given_a_discarded_answer(service, engine, how):
    [handle] = queue_up(service, "a", **({} if how == "restarted" else {"seed": 1}))
    with watch(service.http, handle.id) as events:
        engine.say("a", Delta("old", (1,)))
        read_until(events, "old", [])
    eventually(lambda: service.server._app.state.services.poller.count == 0)
    service.sql("DELETE FROM ledger.watches")
    engine = lose_replica(service) if how != "rerun" else engine
    service.sql("UPDATE ledger.queue SET losses = 1")
    if how == "restarted":
        engine.say("a", Restart(), Delta("new", None))
    elif how == "rerun":
        engine.end("a", EngineDeadError("gone"))
    eventually(lambda: "old" not in saved_text(service))
    assert service.sql("SELECT losses FROM ledger.queue")[0]["losses"] >= 1

    texts = handle.stream(30)
    engine.say("a", Delta("new" if how != "restarted" else "", None))
    assert next(texts) == "new"


def test_a_save_for_a_watcher_clears_no_losses_but_a_drain_after_it_does(service, engine):
    [handle] = queue_up(service, "a")
    engine.say("a")
    service.sql("UPDATE ledger.queue SET losses = 1")
    with watch(service.http, handle.id) as events:
        engine.say("a", Delta("one", (1,)))
        read_until(events, "one", [])
    assert service.sql("SELECT losses FROM ledger.queue")[0]["losses"] == 1
    service.stop("held")
    assert service.sql("SELECT losses FROM ledger.queue")[0]["losses"] == 0
    successor = add_replica(service, HeldEngine())
    successor.end("a")
    assert successor.attempts_at("a")[0].checkpoint.text == "one"


@pytest.mark.parametrize("end", ["cancelled", "failed", "expired", "erased"])
def test_every_other_end_closes_the_stream_and_makes_the_sdk_raise(service, engine, end):
    [handle] = queue_up(service, "a")
    texts = handle.stream(30)
    with watch(service.http, handle.id) as events:
        engine.say("a", Delta("one", (1,)))
        seen = read_until(events, "one", [])
        assert next(texts) == "one"
        {
            "cancelled": handle.cancel,
            "failed": lambda: engine.end("a", BadRequestError("bad", "No.")),
            "expired": lambda: service.sql("UPDATE ledger.queue SET expires_at = now()"),
            "erased": handle.erase,
        }[end]()
        seen += events
    if end == "erased":
        assert (seen[-1].event, seen[-1].data["error"]["code"]) == ("error", "request_not_found")
    else:
        assert (kinds(seen), seen[-1].data["status"]) == (["delta", "done"], end)
    with pytest.raises(NotFoundError if end == "erased" else RequestFailedError):
        next(texts)


def test_a_pending_id_that_never_was_ends_once_intake_has_caught_up(service):
    service.stop("intake")
    service.client.submit("Hi", model="live", max_tokens=1)
    with watch(service.http, ids.fresh()) as events:
        assert next(events).data["status"] == "pending"
        service.start("intake")
        assert [sent.data["error"]["code"] for sent in events] == ["request_not_found"]


def test_a_queued_request_shows_its_position_and_a_quiet_stream_is_kept_alive(service, monkeypatch):
    monkeypatch.setattr(streams, "KEEP_ALIVE_SECONDS", 0.05)
    first, second = queue_up(service, "a", "b", model="unserved")
    with watch(service.http, second.id) as events:
        assert next(events).data["position"] == 2
        first.cancel()
        assert next(events).data["position"] == 1
    reply = service.http.get(f"/v1/requests/{second.id}/events?wait=0.3")
    assert reply.text.count("\n: keep-alive\n") > 1
    with pytest.raises(WaitTimeoutError, match=second.id):
        list(second.stream(timeout=0.1))
    second.cancel()


def test_a_client_that_does_not_read_delays_nobody_and_streams_are_capped(
    service, engine, monkeypatch
):
    [handle] = queue_up(service, "a")
    count = service.server._app.state.services.poller
    eventually(lambda: count.count == 0)
    long = "€" * 3_000_000
    with socket.socket() as slow, watch(service.http, handle.id) as events:
        slow.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        slow.connect(("127.0.0.1", service.port))
        slow.sendall(f"GET /v1/requests/{handle.id}/events HTTP/1.1\r\nHost: x\r\n\r\n".encode())
        eventually(lambda: count.count == 2)
        monkeypatch.setattr(streams, "MAX_STREAMS", 2)
        refused = service.http.get(f"/v1/requests/{handle.id}/events")
        assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
        engine.say("a", Delta(long, (1,)))
        engine.end("a", long)
        assert text_of(events) == long
        eventually(lambda: count.count == 1)
        held = (
            c.transport.get_write_buffer_size() for c in service.server.server_state.connections
        )
        assert max(held) < 128 << 10
    eventually(lambda: count.count == 0)


def test_stalled_clients_share_one_result_and_are_then_cut_off(service, engine, monkeypatch, capfd):
    [handle] = queue_up(service, "a")
    size = 10_000_000
    engine.end("a", {"choices": [{"message": {"content": "one"}, "logprobs": "x" * size}]})
    handle.wait(30)
    with another_api(service) as api, contextlib.ExitStack() as stack:
        open_now = api.server.server_state.connections

        def unsent():
            return [n for c in list(open_now) if (n := c.transport.get_write_buffer_size())]

        def stall():
            slow, before = stack.enter_context(socket.socket()), len(unsent())
            slow.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            slow.settimeout(30)
            slow.connect(("127.0.0.1", api.port))
            slow.sendall(b"GET /v1/requests/%b/events HTTP/1.0\r\n\r\n" % handle.id.encode())
            eventually(lambda: len(unsent()) > before)
            return slow

        assert read_all(api.http, handle.id)[-1].data["text"] == "one"
        stall()
        tracemalloc.start()
        stack.callback(tracemalloc.stop)
        stall()
        assert tracemalloc.get_traced_memory()[0] < size / 2
        assert max(unsent()) < 192 << 10

        monkeypatch.setattr(connections, "STALL_SECONDS", 1)
        with stall().makefile("rb") as reply:
            eventually(lambda: api.server._app.state.services.poller.count == 2)
            assert len(unsent()) == 2
            with pytest.raises(ConnectionResetError):
                reply.read()
    assert "ASGI" not in capfd.readouterr().err


def test_the_last_streams_of_a_process_are_kept_for_tenants_with_few(new_service, monkeypatch):
    service = new_service(without=["replicas"], auth="keys")
    monkeypatch.setattr(streams, "MAX_STREAMS", 10)
    monkeypatch.setattr(streams, "RESERVED_STREAMS", 2)
    keys = [service.new_key(tenant) for tenant in ("large", "small")]
    large, small = (
        (service.http_with(key), f"/v1/requests/{service.client_with(key).submit('a').id}/events")
        for key in keys
    )

    def refusal(http, url):
        return http.get(url, params={"wait": 0}).text.partition("too_many_streams")[1]

    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(watch(*large)) for _ in range(9)]
        assert refusal(*large)
        held.append(stack.enter_context(watch(*small)))
        assert refusal(*small)
    eventually(lambda: not service.server._app.state.services.poller.counts)
    assert not refusal(*large)


def test_streams_outlast_an_outage_of_postgres(service, engine, monkeypatch):
    monkeypatch.setattr(poller, "_POLL_SECONDS", 0.1)
    [handle] = queue_up(service, "a")
    with Relay(service.settings.postgres.url.get_secret_value()) as relay:
        postgres = parse_settings({"postgres": {"url": relay.url}}).postgres
        with another_api(service, postgres=postgres) as api, watch(api.http, handle.id) as events:
            engine.say("a", Delta("one", (1,)))
            seen = read_until(events, "one", [])
            relay.cut()
            assert api.http.get(f"/v1/requests/{handle.id}/events").status_code == 503
            # A browser that reconnects would give up on a 503.
            [told] = read_all(api.http, handle.id, seen[-1].id)
            assert told.data["error"]["code"] == "unavailable"
            engine.say("a", Delta(" two", (2,)))
            relay.restore()
            read_until(events, "one two", seen)
            engine.end("a", "one two")
            assert kinds([*seen, *events]) == ["delta", "done"]


def test_the_sdk_goes_on_at_another_process_when_one_stops(service, other, engine):
    [handle] = queue_up(service, "a")
    with another_api(service) as api, Client(api.url) as client:
        texts = client.get(handle.id).stream(30)
        engine.say("a", Delta("one", (1,)))
        assert next(texts) == "one"
        api.server.should_exit = True
        api._serving.result(5)  # Well short of the time after which streams would be cut.
        client._http.base_url = other.url  # As a load balancer would.
        engine.end("a", "one two")
        assert list(texts) == [" two"]


@pytest.mark.parametrize(
    ("again", "rest"), [("one two three", " three"), ("one 2 three", None), ("one", None)]
)
def test_the_sdk_skips_a_repeat_and_raises_where_the_answer_differs(service, engine, again, rest):
    [handle] = queue_up(service, "a", seed=1)
    texts, events = handle.stream(30), handle.events(30)
    engine.say("a", Delta("one two", (1,)))
    assert next(texts) == "one two"
    assert [next(events).type, next(events).text] == ["status", "one two"]
    successor = lose_replica(service)
    successor.say("a", Delta("one", (1,)))
    assert "reset" in (event.type for event in events)
    successor.end("a", again)
    if rest:
        assert "".join(texts) == rest
    else:
        with pytest.raises(StreamResetError):
            list(texts)
    assert "".join(event.text for event in events) == again


def test_many_clients_of_a_simulated_engine_each_get_the_whole_text(service, other):
    handle = service.client.submit("Hi", model="live", max_tokens=60, ignore_eos=True)

    async def read(url):
        async with AsyncClient(url) as client:
            return [text async for text in client.get(handle.id).stream(30)]

    async def read_many():
        return await asyncio.gather(*map(read, [service.url, other.url] * 3))

    with ThreadPoolExecutor(1) as thread:
        readings = thread.submit(asyncio.run, read_many()).result()
    assert {"".join(texts) for texts in readings} == {handle.result(30).text}


def test_the_sdk_names_an_unknown_id_and_a_service_that_is_away(service):
    with pytest.raises(NotFoundError):
        list(service.client.get(ids.fresh()).stream())
    with closed_port() as port, Client(f"127.0.0.1:{port}", retry_for=0.1) as client:
        with pytest.raises(UnavailableError, match="Can't reach"):
            list(client.get(ids.fresh()).stream())


def test_a_streamed_answer_cannot_steer_a_terminal(service, engine, capsys, monkeypatch):
    [handle] = queue_up(service, "a")
    engine.end("a", "\x1b[2Jone")
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    print_stream(handle, 30)
    assert capsys.readouterr().out.endswith("\\x1b[2Jone\n")
