"""How an operator's command finds Postgres and Kafka: in the settings, or in a running `dev`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from queue_service.cli.options import CommandError
from queue_service.settings import Settings, load_settings

DataDir = Annotated[
    Path | None, typer.Option("--data-dir", help="Use the running `dev` with this data folder.")
]

DEFAULT_DATA_DIR = Path(".queue-service")


def find_settings(config: Path | None, data_dir: Path | None) -> Settings:
    if folder := find_dev(config, data_dir):
        return load_settings(folder / "state" / "settings.yaml", {})
    return load_settings(config)


def find_dev(config: Path | None, data_dir: Path | None) -> Path | None:
    """The data folder of the `dev` to use, or None to use the settings.

    Without --data-dir, settings that name a Postgres or a Kafka win over a running `dev`.
    """
    if data_dir is None:
        settings = load_settings(config)
        names_servers = "url" in settings.postgres.model_fields_set or (
            "bootstrap_servers" in settings.kafka.model_fields_set
        )
        if names_servers or (data_dir := _folder_of_dev(config)) is None:
            return None
    folder = data_dir.expanduser()
    if not os.access(folder / "dev.json", os.R_OK):
        raise CommandError(f"No `queue-service dev` of this user is running on {folder}.")
    return folder


def _folder_of_dev(config: Path | None) -> Path | None:
    """The folder of the `dev` that was started with this settings file, or the default folder."""
    from queue_service.tools.local.discovery import folders_started_with

    folders = folders_started_with(config) if config else []
    if len(folders) > 1:
        choices = ", ".join(map(str, folders))
        raise CommandError(f"Several `dev`s run with {config}. Choose a --data-dir: {choices}.")
    if folders:
        return folders[0]
    return DEFAULT_DATA_DIR if (DEFAULT_DATA_DIR / "dev.json").exists() else None
