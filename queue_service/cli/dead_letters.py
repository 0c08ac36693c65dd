"""The operator's commands for records that were not requests."""

import asyncio
import json
import sys
from collections import Counter
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from queue_service import wording
from queue_service.cli.operator import DataDir, find_settings
from queue_service.cli.options import CommandError, Config, Json
from queue_service.cli.printing import print_json
from queue_service.limits import MAX_PAGE_ITEMS, MAX_REQUEST_BYTES
from queue_service.settings import Settings

if TYPE_CHECKING:
    from queue_service.kafka.letterbox import Letterbox, Summary
    from queue_service.kafka.letters import LetterId
    from queue_service.replay import Outcome
    from queue_service.replayed import States

T = TypeVar("T")

app = typer.Typer(help="List and replay records that were not requests.", no_args_is_help=True)


@app.command("list")
def list_letters(
    limit: Annotated[int, typer.Option(min=1, max=MAX_PAGE_ITEMS)] = 20,
    after: Annotated[str | None, typer.Option(help="Go on where an earlier page ended.")] = None,
    config: Config = None,
    data_dir: DataDir = None,
    as_json: Json = False,
) -> None:
    """List dead letters, newest first."""
    places = None if after is None else [_parse_id(place) for place in after.split(",")]
    rows, rest = _run(_page(find_settings(config, data_dir), limit, places))
    if as_json:
        print_json({"data": rows, "has_more": bool(rest), "after": rest or None})
        return
    for row in rows:
        replayed = f"  replayed as {row['request_id']} ({row['status']})" if row["replayed"] else ""
        cut = "  truncated" if row["truncated"] else ""
        print(f"{row['id']}  {row['time']}  {row['origin'] or 'no origin'}{cut}{replayed}")
        print(f"    reason: {row['reason']}\n    value:  {row['preview'] or '(none)'}")
    if rest or not rows:
        _say(f"There are more: --after {rest}" if rest else "No dead letters.")


@app.command()
def show(
    letter_id: Annotated[str, typer.Argument(metavar="ID")],
    config: Config = None,
    data_dir: DataDir = None,
) -> None:
    """Print a letter's value: byte for byte, or on a terminal with control characters spelt out."""
    value = _run(_value(find_settings(config, data_dir), _parse_id(letter_id)))
    if value is None:
        _say("The record has no value.")
    elif sys.stdout.isatty():
        print(wording.printable(value.decode(errors="backslashreplace")))
    else:
        sys.stdout.buffer.write(value)


@app.command()
def replay(
    letter_ids: Annotated[list[str] | None, typer.Argument(metavar="ID...")] = None,
    every: Annotated[bool, typer.Option("--all", help="Every letter that is there now.")] = False,
    value: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="A mended value to send, or - for standard input."),
    ] = None,
    config: Config = None,
    data_dir: DataDir = None,
    as_json: Json = False,
) -> None:
    """Send letters back to their topic. A letter becomes at most one request."""
    wanted = list(dict.fromkeys(map(_parse_id, letter_ids or ())))
    if every == bool(wanted):
        raise CommandError("Give either the ids of letters or --all.")
    if value is not None and len(wanted) != 1:
        raise CommandError("--value mends one letter: give exactly one id.")
    mended = None if value is None else _read_value(value)
    counts = _run(_report(_replay(find_settings(config, data_dir), wanted, mended), as_json))
    _say(", ".join(f"{n} {name}" for name, n in counts.items()) or "No dead letters.")
    if counts["refused"] or counts["still_bad"]:
        raise typer.Exit(1)


async def _page(
    settings: Settings, limit: int, after: "list[LetterId] | None"
) -> tuple[list[dict[str, Any]], str]:
    from queue_service.replayed import becoming

    async with _open(settings) as (box, states):
        letters, rest = await box.page(limit, after)
        requests = [becoming(settings, x.origin, x.idempotency_key, x.replay_mark) for x in letters]
        found = await states.of(requests)
    rows = []
    for letter, (_, request_id) in zip(letters, requests, strict=True):
        status = found.get(request_id)
        replayed = None if states.outage else status is not None
        request = {"replayed": replayed, "request_id": status and request_id, "status": status}
        rows.append(_row(letter) | request)
    return rows, ",".join(map(str, rest))


def _row(letter: "Summary") -> dict[str, Any]:
    return {
        "id": str(letter.id),
        "time": f"{letter.time:%FT%TZ}",
        "origin": letter.origin and str(letter.origin),
        "reason": letter.reason,
        "preview": letter.preview,
        "truncated": letter.is_truncated,
    }


async def _value(settings: Settings, letter_id: "LetterId") -> bytes | None:
    from queue_service.kafka.letterbox import NoLetterError

    async with _open(settings) as (box, _):
        letter = await box.get(letter_id)
        try:
            record = await box.whole(letter)
        except NoLetterError as error:
            _say(f"{error} This is only its start.")
            record = letter.record
    value: bytes | None = record.value
    return value


async def _replay(
    settings: Settings, wanted: "list[LetterId]", mended: bytes | None
) -> "AsyncIterator[list[Outcome]]":
    from queue_service.kafka.letterbox import NoLetterError
    from queue_service.kafka.writer import Writer
    from queue_service.replay import Outcome, Replay

    writer = Writer(settings.kafka)
    try:
        async with _open(settings) as (box, states):
            sender = Replay(settings, box, writer, states)
            for letter_id in wanted:
                try:
                    yield await sender.send([await box.get(letter_id)], mended)
                except NoLetterError as error:
                    yield [Outcome(str(letter_id), "refused", message=str(error))]
            if not wanted:
                async for letters in box.every():
                    yield await sender.send(sender.unseen(letters))
    finally:
        await writer.close()


async def _report(groups: "AsyncIterator[list[Outcome]]", as_json: bool) -> Counter[str]:
    """Line by line, so that nothing is kept and a run that is cut short has said what it did."""
    counts: Counter[str] = Counter()
    async for outcomes in groups:
        for outcome in outcomes:
            counts[outcome.outcome] += 1
            line = "  ".join(part for part in asdict(outcome).values() if part)
            print(json.dumps(asdict(outcome)) if as_json else wording.printable(line))
    return counts


@asynccontextmanager
async def _open(settings: Settings) -> "AsyncIterator[tuple[Letterbox, States]]":
    from queue_service.kafka.letterbox import open_letterbox
    from queue_service.ledger.database import open_database
    from queue_service.replayed import States

    letterbox = open_letterbox(settings.kafka, [source.topic for source in settings.sources])
    async with letterbox as box, open_database(settings.postgres) as database:
        yield box, (states := States(database))
    if states.outage:
        _say(f"What was replayed before is not known. {states.outage}")


def _run(work: Coroutine[Any, Any, T]) -> T:
    import logging

    from queue_service.kafka.connection import KafkaUnavailableError
    from queue_service.kafka.letterbox import NoLetterError

    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)
    try:
        return asyncio.run(work)
    except NoLetterError as error:
        raise CommandError(str(error)) from None
    except KafkaUnavailableError as error:
        raise CommandError(f"{error}. It is safe to run the command again.") from None


def _parse_id(text: str) -> "LetterId":
    from queue_service.kafka.letters import LetterId

    if letter_id := LetterId.parse(text.strip()):
        return letter_id
    raise CommandError(f"{wording.quoted(text)} is not the id of a letter, such as 0-17.")


def _read_value(name: str) -> bytes:
    """As UTF-8, whatever an editor or a shell saved it in."""
    limit = 2 * MAX_REQUEST_BYTES
    try:
        with sys.stdin.buffer if name == "-" else Path(name).expanduser().open("rb") as file:
            data = file.read(limit + 1)
        if len(data) > limit:
            raise CommandError(f"The value is over the limit of {MAX_REQUEST_BYTES >> 20} MiB.")
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise CommandError(f"Can't read {name}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        place = f"Byte {error.start} of the value is not valid {error.encoding}"
        raise CommandError(f"{place}. Save it as UTF-8.") from None
    if not text.strip():
        raise CommandError("The value is empty.")
    return text.lstrip("\ufeff").encode()


def _say(message: str) -> None:
    print(wording.printable(message), file=sys.stderr)
