"""How an operator's command finds Postgres and Kafka: in the settings, or in a running `dev`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from queue_service.cli.options import CommandError
from queue_service.settings import Settings, load_settings

DataDir = Annotated[
    Path | None, typer.Option("--data-dir", help="The data folder of a running `dev`.")
]

_DEFAULT_DATA_DIR = Path(".queue-service")


def find_settings(config: Path | None, data_dir: Path | None) -> Settings:
    """Settings that name a Postgres or a Kafka win over a `dev` that nobody asked for."""
    if data_dir is None:
        settings = load_settings(config)
        names_servers = "url" in settings.postgres.model_fields_set or (
            "bootstrap_servers" in settings.kafka.model_fields_set
        )
        if names_servers or not (_DEFAULT_DATA_DIR / "dev.json").exists():
            return settings
    folder = (data_dir or _DEFAULT_DATA_DIR).expanduser()
    if not os.access(folder / "dev.json", os.R_OK):
        raise CommandError(f"No `queue-service dev` of yours is running on {folder}.")
    return load_settings(folder / "state" / "settings.yaml", {})
