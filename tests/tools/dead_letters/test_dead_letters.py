import json
import secrets

import pytest
import yaml
from confluent_kafka import TopicPartition
from structlog.testing import capture_logs
from typer.testing import CliRunner

from queue_service.cli import app
from queue_service.cli.options import CommandError
from queue_service.engines.simulated import expected_text
from queue_service.settings import parse_settings
from tests.support.outside_client import admin, consume, is_empty, produce, set_topic_config
from tests.support.service import Service, closed_port, eventually


class Operator:
    def __init__(self, document, folder):
        self.service = Service(parse_settings(document))
        self.kafka = self.service.settings.kafka
        self.config = folder / "settings.yaml"
        self.config.write_text(yaml.safe_dump(document))
        self._letters = 0

    def run(self, *arguments, stdin=None, **environ):
        line = ["dead-letters", *map(str, arguments), "--config", str(self.config)]
        return CliRunner().invoke(app, line, input=stdin, env=environ, catch_exceptions=False)

    def listed(self, *arguments, **environ):
        return json.loads(self.run("list", "--json", *arguments, **environ).stdout)

    def replay(self, *arguments, **more):
        lines = self.run("replay", "--json", *arguments, **more).stdout.splitlines()
        return [json.loads(line) for line in lines]

    def send_invalid(self, *values, topic=None, **record):
        produce(self.kafka, topic or self.kafka.requests_topic, values, **record)
        self.await_letters(len(values))

    def await_letters(self, more):
        self._letters += more
        consume(self.kafka, self.kafka.dead_letters_topic, self._letters)


@pytest.fixture
def operator(new_document, tmp_path):
    # The service runs in this process, and its log would mix with the commands' output.
    with capture_logs():
        made = Operator(new_document(), tmp_path)
        yield made
        made.service.close()


def test_paging_gives_each_letter_once_though_intake_wrote_it_twice(operator):
    operator.send_invalid(*[b"junk %d" % n for n in range(25)])
    service = operator.service
    service.stop("intake")
    service.sql("DELETE FROM ledger.positions")
    service.start("intake")
    operator.await_letters(25)

    pages = [operator.listed("--limit", 10)]
    while pages[-1]["has_more"]:
        pages.append(operator.listed("--limit", 10, "--after", pages[-1]["after"]))
    rows = [row for page in pages for row in page["data"]]
    assert [len(page["data"]) for page in pages] == [10, 10, 5]
    assert {row["origin"]: row["preview"] for row in rows} == {
        f"{operator.kafka.requests_topic}/0/{n}": f"junk {n}" for n in range(25)
    }


def test_no_byte_of_a_letter_reaches_the_terminal_but_a_pipe_gets_them_all(operator):
    value = b"\x1b[2J\xff\r\n\xc2\x9b\xe2\x80\xae" + b"x" * 5000
    headers = {"qs-reason": b"\x1b]0;title\x07\xff", "qs-topic": b"\x1b[2J", "qs-offset": None}
    operator.send_invalid(value, topic=operator.kafka.dead_letters_topic, headers=headers)
    lines = operator.run("list").stdout.removesuffix("\n").split("\n")
    assert [line.isprintable() and len(line) < 200 for line in lines] == [True] * 3
    assert r"\x1b[2J\xff\r\n\x9b\u202e" in lines[2]
    assert operator.run("show", "0-0").stdout_bytes == value
    with pytest.raises(CommandError, match="has no letter 0-1"):
        operator.run("show", "0-1")
    with closed_port() as port:
        [row] = operator.listed(QS_POSTGRES__URL=f"postgresql://127.0.0.1:{port}/none")["data"]
    assert row["replayed"] is None


def test_a_corrected_letter_is_one_request_however_often_it_is_replayed(operator, tmp_path):
    operator.send_invalid(b'{"promt": "x"}', key=b"k", headers={"trace": "t"})
    [row] = operator.listed()["data"]
    assert (row["replayed"], "Did you mean 'prompt'" in row["reason"]) == (False, True)
    [invalid] = operator.replay(row["id"], "--value", "-", stdin='{"prompt": "a", "model": "chta"}')
    assert (invalid["outcome"], "Did you mean 'chat'" in invalid["message"]) == ("refused", True)

    operator.service.stop("intake")
    outcomes = []
    for encoding in ("utf-16", "utf-8-sig"):
        (tmp_path / "corrected").write_bytes('{\r\n"prompt": "Grüße"}\r\n'.encode(encoding))
        outcomes += operator.replay(row["id"], "--value", tmp_path / "corrected")
    operator.service.start("intake")
    assert outcomes[0] == outcomes[1]
    status = operator.service.client.get(outcomes[0]["request_id"]).result(30)
    assert status.text == expected_text({"prompt": "Grüße"})
    for record in consume(operator.kafka, operator.kafka.requests_topic, 3):
        assert (record.key(), dict(record.headers())["trace"]) == (b"k", b"t")

    other = '{"prompt": "b", "idempotency_key": "its own"}'
    [again] = operator.replay(row["id"], "--value", "-", stdin=other)
    assert (again["outcome"], again["request_id"]) == ("already_replayed", status.id)
    [row] = operator.listed()["data"]
    assert (row["replayed"], row["request_id"], row["status"]) == (True, status.id, "succeeded")
    assert [found.id for found in operator.service.client.list()] == [status.id]


def test_all_ends_and_sends_nothing_where_a_record_could_choose_its_tenant(operator, monkeypatch):
    kafka = operator.kafka
    with monkeypatch.context() as broken:
        broken.setattr("queue_service.consumers.intake.consumer.accept", lambda *_: 1 / 0)
        operator.send_invalid(
            {"prompt": "a"}, {"prompt": "b", "idempotency_key": "k"}, b"junk", None
        )
    for topic in (kafka.accepted_topic, kafka.results_topic):
        origin = {"qs-topic": topic, "qs-partition": "0", "qs-offset": "0"}
        operator.send_invalid({"prompt": "forged"}, topic=kafka.dead_letters_topic, headers=origin)

    first = operator.replay("--all")
    assert sorted(o["outcome"] for o in first) == ["refused"] * 3 + ["sent"] * 2 + ["still_bad"]
    for sent in (o for o in first if o["outcome"] == "sent"):
        assert operator.service.client.get(sent["request_id"]).result(30).tenant == "default"
    operator.await_letters(1)
    second = sorted(o["outcome"] for o in operator.replay("--all"))
    assert second == ["already_replayed"] * 2 + ["refused"] * 3 + ["still_bad"]
    assert is_empty(kafka, kafka.accepted_topic)
    assert {record.key() for record in consume(kafka, kafka.requests_topic, 8)} == {None}
    assert len(list(operator.service.client.list())) == 2


def test_a_truncated_letter_is_fetched_whole_for_as_long_as_its_origin_has_it(
    operator, monkeypatch
):
    kafka = operator.kafka
    set_topic_config(kafka, kafka.dead_letters_topic, "max.message.bytes", 150_000)
    gone, kept = (json.dumps({"prompt": secrets.token_hex(100_000)}).encode() for _ in "12")
    with monkeypatch.context() as broken:
        broken.setattr("queue_service.consumers.intake.consumer.accept", lambda *_: 1 / 0)
        operator.send_invalid(gone, kept)
    eventually(lambda: operator.service.sql("SELECT FROM ledger.positions WHERE next_offset = 2"))
    client = admin(kafka)
    [deletion] = client.delete_records([TopicPartition(kafka.requests_topic, 0, 1)]).values()
    deletion.result()

    rows = sorted(operator.listed()["data"], key=lambda row: row["origin"])
    assert [row["truncated"] for row in rows] == [True, True]
    assert operator.run("show", rows[1]["id"]).stdout_bytes == kept
    refused, sent = operator.replay(*(row["id"] for row in rows))
    assert (refused["outcome"], "no longer has" in refused["message"]) == ("refused", True)
    answer = operator.service.client.get(sent["request_id"]).result(30).text
    assert answer == expected_text(json.loads(kept))
