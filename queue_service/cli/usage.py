"""`queue-service usage`: tokens and cost, for chargeback."""

import csv
import io
import sys
from typing import Annotated

import typer

from queue_service.base import wording
from queue_service.base.formulas import unescape_formula
from queue_service.cli.options import ApiKey, CommandError, Json, Url
from queue_service.cli.printing import print_json, print_table
from queue_service.sdk.admin import UsageQuery
from queue_service.sdk.client import Client

_BY = "Any of tenant, model, batch, key and metadata.KEY, and one of hour, day and month."
_SHOWN = ("requests", "input_tokens", "output_tokens", "cost")


def usage(
    url: Url = None,
    api_key: ApiKey = None,
    by: Annotated[str, typer.Option(metavar="A,B", help=_BY)] = "tenant,model",
    month: Annotated[str | None, typer.Option(help="A month in UTC, such as 2026-12.")] = None,
    since: Annotated[str | None, typer.Option(help="The first day or time.")] = None,
    until: Annotated[str | None, typer.Option(help="The day or time after the last.")] = None,
    tenant: Annotated[str | None, typer.Option(help="Only this tenant.")] = None,
    model: Annotated[str | None, typer.Option(help="Only this model.")] = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print all figures as CSV.")] = False,
    as_json: Json = False,
) -> None:
    """Report tokens and cost, by default for the last 30 days.

    An admin key reports on all tenants.
    """
    if as_csv and as_json:
        raise CommandError("Give either --csv or --json, not both.")
    query = UsageQuery(by=by, month=month, since=since, until=until, tenant=tenant, model=model)
    with Client(url, api_key) as client:
        if as_json:
            print_json(client.usage(**query))
            return
        text = client.usage_csv(**query)
    if not as_csv:
        _print_summary(text)
    elif sys.stdout.isatty():
        print("\n".join(map(wording.printable, text.splitlines())))
    else:
        sys.stdout.buffer.write(text.encode())


def _print_summary(text: str) -> None:
    names, *rows = csv.reader(io.StringIO(text))
    columns = [*range(names.index(_SHOWN[0])), *map(names.index, _SHOWN)]
    cells = (tuple(unescape_formula(row[at]) for at in columns) for row in rows)
    print_table(tuple(names[at] for at in columns), cells)
