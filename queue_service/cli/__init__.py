"""The `queue-service` command. Each command imports its heavy dependencies only when it runs."""

import io
import sys
from collections.abc import Callable
from importlib.metadata import version
from typing import Annotated, NoReturn

import typer

from queue_service.cli import (
    actions,
    batches,
    dead_letters,
    dev,
    doctor,
    keys,
    pauses,
    reading,
    run,
    server,
    status,
    submit,
    tenants,
    usage,
)
from queue_service.cli.options import Command, CommandError, Group, OnceEach
from queue_service.cli.printing import say
from queue_service.sdk.errors import QueueServiceError
from queue_service.settings import SettingsError
from queue_service.tools.local import StackError

app = typer.Typer(
    cls=Group,
    help="A self-hosted queue for LLM inference. To try it, start `queue-service dev`.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
_PANELS: dict[str, list[Callable[..., None]]] = {
    "On one machine": [dev.dev, run.run],
    "Client": [
        *(submit.submit, reading.get, reading.list_requests),
        *(actions.cancel, actions.retry, actions.redeliver, actions.erase),
        *(pauses.pause, pauses.resume, pauses.pauses, status.status),
        *(tenants.tenants, usage.usage, tenants.audit),
    ],
    "Production": [server.api, server.workers, server.migrate, doctor.doctor],
}
for _panel, _commands in _PANELS.items():
    for _command in _commands:
        _name = _command.__name__.removesuffix("_requests")
        _kind = OnceEach if _panel == "Client" else Command
        app.command(_name, cls=_kind, rich_help_panel=_panel)(_command)
app.add_typer(batches.app, name="batches", rich_help_panel="Client")
app.add_typer(keys.app, name="keys", rich_help_panel="Production")
app.add_typer(dead_letters.app, name="dead-letters", rich_help_panel="Production")


def _show_version(asked: bool) -> None:
    if asked:
        print(version("queue-service"))
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Print an answer even if the terminal's encoding lacks one of its characters.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="queue-service")
    except (CommandError, QueueServiceError, SettingsError, StackError) as error:
        _fail(str(error))
    except ModuleNotFoundError as error:
        _fail(
            f"This command needs {error.name}, which a bare install leaves out. Install the "
            "extra [local] for `dev` and `run`, or [server] for the production commands."
        )


def _fail(message: str) -> NoReturn:
    say(f"error: {message}")
    sys.exit(1)
