"""The options that several commands take."""

from pathlib import Path
from typing import Annotated

import typer


class CommandError(Exception):
    """A command can't go on. The message says why, and no traceback is shown."""


Config = Annotated[
    Path | None, typer.Option("--config", envvar="QS_CONFIG", help="The YAML settings file.")
]
Url = Annotated[str | None, typer.Option("--url", envvar="QS_URL", help="A running service.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
