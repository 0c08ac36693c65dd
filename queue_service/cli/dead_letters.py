"""`queue-service dead-letters`: inspect and replay Kafka records that were not valid requests."""

import asyncio
import json
import logging
import sys
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from queue_service.base import wording
from queue_service.cli.operator import DataDir, find_settings
from queue_service.cli.options import Command, CommandError, Config, Group, Json
from queue_service.cli.printing import print_json, say
from queue_service.protocol.limits import MAX_PAGE_ITEMS, MAX_REQUEST_BYTES
from queue_service.settings import Settings

if TYPE_CHECKING:
    from queue_service.kafka.dead_letters import DeadLetterId
    from queue_service.tools.dead_letters.admin import DeadLetterAdmin
    from queue_service.tools.dead_letters.replay import ReplayOutcome

T = TypeVar("T")

app = typer.Typer(
    cls=Group,
    help="List and replay Kafka records that were not valid requests.",
    no_args_is_help=True,
)


@app.command("list", cls=Command)
def list_letters(
    limit: Annotated[int, typer.Option(min=1, max=MAX_PAGE_ITEMS, help="The most to list.")] = 20,
    after: Annotated[
        str | None,
        typer.Option(metavar="CURSOR", help="Continue from the cursor that the last page printed."),
    ] = None,
    config: Config = None,
    data_dir: DataDir = None,
    as_json: Json = False,
) -> None:
    """List dead letters, newest first."""
    places = None if after is None else [_parse_id(place) for place in after.split(",")]
    rows, left = _run(find_settings(config, data_dir), lambda admin: admin.page(limit, places))
    rest = ",".join(map(str, left))
    if as_json:
        print_json({"data": rows, "has_more": bool(rest), "after": rest or None})
        return
    for row in rows:
        replayed = f"  replayed as {row['request_id']} ({row['status']})" if row["replayed"] else ""
        cut = "  truncated" if row["truncated"] else ""
        print(f"{row['id']}  {row['time']}  {row['origin'] or 'no origin'}{cut}{replayed}")
        print(f"    reason: {row['reason']}\n    value:  {row['preview'] or '(none)'}")
    if rest or not rows:
        say(f"There are more: --after {rest}" if rest else "No dead letters.")


@app.command(cls=Command)
def show(
    letter_id: Annotated[
        str, typer.Argument(metavar="ID", help="The dead letter's id, such as 0-17.")
    ],
    config: Config = None,
    data_dir: DataDir = None,
) -> None:
    """Print a dead letter's value.

    The output is the exact bytes, except that control characters are escaped on a terminal.
    """
    wanted = _parse_id(letter_id)
    value, why_cut = _run(find_settings(config, data_dir), lambda admin: admin.value(wanted))
    if why_cut:
        say(f"{why_cut} This is only its start.")
    if value is None:
        say("The record has no value.")
    elif sys.stdout.isatty():
        print(wording.printable(value.decode(errors="backslashreplace")))
    else:
        sys.stdout.buffer.write(value)


@app.command(cls=Command)
def replay(
    letter_ids: Annotated[
        list[str] | None,
        typer.Argument(metavar="ID...", help="The ids of the dead letters to replay."),
    ] = None,
    every: Annotated[bool, typer.Option("--all", help="Replay all dead letters.")] = False,
    value: Annotated[
        str | None,
        typer.Option(
            metavar="FILE", help="A file with a corrected value, or - for standard input."
        ),
    ] = None,
    config: Config = None,
    data_dir: DataDir = None,
    as_json: Json = False,
) -> None:
    """Send dead letters back to their topic.

    Each one becomes at most one request, however often it is replayed.
    """
    wanted = list(dict.fromkeys(map(_parse_id, letter_ids or ())))
    if every == bool(wanted):
        raise CommandError("Give either the ids of dead letters or --all.")
    if value is not None and len(wanted) != 1:
        raise CommandError("--value replaces one dead letter's value: give exactly one id.")
    corrected = None if value is None else _read_value(value)
    settings = find_settings(config, data_dir)
    counts = _run(settings, lambda admin: _report(admin.replay(wanted, corrected), as_json))
    say(", ".join(f"{n} {name}" for name, n in counts.items()) or "No dead letters.")
    if counts["refused"] or counts["still_bad"]:
        raise typer.Exit(1)


async def _report(groups: "AsyncIterator[list[ReplayOutcome]]", as_json: bool) -> Counter[str]:
    """Print each outcome as it comes, so that an interrupted run has reported what it did."""
    counts: Counter[str] = Counter()
    async for outcomes in groups:
        for outcome in outcomes:
            counts[outcome.outcome] += 1
            line = "  ".join(part for part in asdict(outcome).values() if part)
            print(json.dumps(asdict(outcome)) if as_json else wording.printable(line))
    return counts


def _run(settings: Settings, work: Callable[["DeadLetterAdmin"], Awaitable[T]]) -> T:
    from queue_service.kafka.dead_letter_reader import DeadLetterNotFoundError
    from queue_service.kafka.errors import KafkaUnavailableError
    from queue_service.tools.dead_letters.admin import open_admin

    async def with_admin() -> T:
        async with open_admin(settings) as admin:
            done = await work(admin)
        if admin.outage:
            say(f"Can't tell which ones were already replayed. {admin.outage}")
        return done

    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)
    try:
        return asyncio.run(with_admin())
    except DeadLetterNotFoundError as error:
        raise CommandError(str(error)) from None
    except KafkaUnavailableError as error:
        raise CommandError(f"{error}. It is safe to run the command again.") from None


def _parse_id(text: str) -> "DeadLetterId":
    from queue_service.kafka.dead_letters import DeadLetterId

    if letter_id := DeadLetterId.parse(text.strip()):
        return letter_id
    raise CommandError(f"{wording.quoted(text)} is not a dead letter's id, such as 0-17.")


def _read_value(name: str) -> bytes:
    """Read a file or standard input, and convert it to UTF-8."""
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
