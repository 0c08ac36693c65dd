"""The command reference is generated from the help texts, so they must describe everything."""

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from queue_service.cli import app


def commands(command, path=""):
    yield path.strip(), command
    for name, each in getattr(command, "commands", {}).items():
        yield from commands(each, f"{path} {name}")


COMMANDS = dict(commands(get_command(app)))


@pytest.mark.parametrize("path", COMMANDS)
def test_everything_has_help_and_no_flag_shows_a_value(path):
    assert COMMANDS[path].help
    assert [param.name for param in COMMANDS[path].params if not param.help] == []
    shown = CliRunner().invoke(app, [*path.split(), "--help"])
    assert shown.exit_code == 0
    assert "<bool>" not in shown.stdout
