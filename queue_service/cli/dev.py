"""`queue-service dev`: the whole service on one machine."""

import functools
import shlex
import shutil
import sys
from pathlib import Path
from typing import Annotated

import typer

from queue_service.cli.operator import DEFAULT_DATA_DIR
from queue_service.settings.service import Settings
from queue_service.settings.sources import DEFAULT_TENANT
from queue_service.tools.local import say

DEFAULT_PORT = 8000

Config = Annotated[
    Path | None,
    typer.Option(
        envvar="QS_CONFIG",
        help="The YAML settings file. Without one, a small chat model is served.",
    ),
]
DataDir = Annotated[Path, typer.Option(help="The folder for data and logs.")]
Port = Annotated[int, typer.Option(min=0, max=65535, help="The API's port, or 0 for a free one.")]
Prepare = Annotated[
    bool, typer.Option("--prepare", help="Download all that is needed to start offline, and exit.")
]


def dev(
    config: Config = None,
    data_dir: DataDir = DEFAULT_DATA_DIR,
    port: Port = DEFAULT_PORT,
    prepare: Prepare = False,
) -> None:
    """Run the whole service on this machine, with its own Kafka, Postgres and Ray."""
    from queue_service.tools.local import stack

    if prepare:
        stack.prepare(config, data_dir)
        say("Everything is downloaded. `queue-service dev` now starts without the network.")
    else:
        stack.serve(config, data_dir, port, on_ready=functools.partial(_welcome, data_dir))


def _welcome(data_dir: Path, url: str, settings: Settings) -> None:
    get_key = header = ""
    if settings.auth == "keys":
        program = ["queue-service"] if _is_on_path() else [sys.executable, "-m", "queue_service"]
        folder = str(data_dir.expanduser().resolve())
        create = shlex.join([*program, "keys", "create", DEFAULT_TENANT, "--data-dir", folder])
        get_key = f"  export QS_API_KEY=$({create})\n"
        header = ' -H "Authorization: Bearer $QS_API_KEY"'
    typer.echo(
        f"\nReady at {url} (Ctrl-C stops it). Try:\n\n{get_key}"
        f"  curl {url}/v1/requests{header} -H 'Content-Type: application/json' "
        """-d '{"prompt": "Why is the sky blue?", "max_tokens": 64}'\n"""
        f"  curl '{url}/v1/requests/ID?wait=60'{header}\n"
    )


def _is_on_path() -> bool:
    """Whether the user typed the bare command name. `scripts/run` passes its full path."""
    return shutil.which("queue-service") == sys.argv[0]
