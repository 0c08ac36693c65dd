"""`queue-service dev`: the whole service on one machine."""

from pathlib import Path
from typing import Annotated

import typer

from queue_service.local import say

DEFAULT_PORT = 8000

Config = Annotated[
    Path | None,
    typer.Option(envvar="QS_CONFIG", help="The settings file. Without one: a small chat model."),
]
DataDir = Annotated[Path, typer.Option(help="Where data and logs are kept.")]
Port = Annotated[int, typer.Option(min=0, max=65535, help="The API's port, or 0 for a free one.")]
Prepare = Annotated[
    bool, typer.Option("--prepare", help="Only download, so that later starts need no network.")
]


def dev(
    config: Config = None,
    data_dir: DataDir = Path(".queue-service"),
    port: Port = DEFAULT_PORT,
    prepare: Prepare = False,
) -> None:
    """Run the whole service on this machine, with its own Kafka, Postgres and Ray."""
    from queue_service.local import stack

    if prepare:
        stack.prepare(config, data_dir)
        say("All is downloaded. `queue-service dev` now starts without the network.")
    else:
        stack.serve(config, data_dir, port, on_ready=_welcome)


def _welcome(url: str) -> None:
    typer.echo(
        f"\nReady at {url} (Ctrl-C stops it). Try:\n\n"
        f"  curl {url}/v1/requests -H 'Content-Type: application/json' "
        """-d '{"prompt": "Why is the sky blue?", "max_tokens": 64}'\n"""
        f"  curl '{url}/v1/requests/ID?wait=60'\n"
    )
