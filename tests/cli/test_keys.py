import json
import re
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from queue_service.cli import app
from queue_service.cli.options import CommandError
from tests.support.service import closed_port

pytestmark = pytest.mark.server


@pytest.fixture
def keys(ledger_url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def keys(*arguments, stdin=None, url=ledger_url):
        options = {"input": stdin, "env": {"QS_POSTGRES__URL": url}, "catch_exceptions": False}
        return CliRunner().invoke(app, ["keys", *arguments], **options).stdout

    return keys


def test_create_list_and_revoke(keys):
    printed = keys("create", "support", "--name", "[red]ci")
    assert re.fullmatch(r"qs_[A-Za-z0-9]{43}\n", printed)
    admin = json.loads(keys("create", "ops", "--admin", "--json"))
    assert (admin["tenant"], admin["admin"], admin["revoked_at"]) == ("ops", True, None)

    _, first, second = keys("list").splitlines()
    assert (first.split()[1], first.split()[-1], second.split()[2]) == ("support", "[red]ci", "yes")
    secret = admin.pop("key")
    assert secret not in second
    assert json.loads(keys("list", "ops", "--json")) == {"data": [admin]}

    assert first.split()[0] in keys("revoke", "-", stdin=printed)
    revoked = json.loads(keys("revoke", admin["id"], "--json"))
    assert json.loads(keys("revoke", secret, "--json")) == revoked
    assert all(key["revoked_at"] for key in json.loads(keys("list", "--json"))["data"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["create", "two words"], "TENANT: must be"),
        (["create", "a", "--name", "\x1b[2J"], "printable"),
        (["create", "a", "--expires-in", "1y"], "--expires-in: .*such as 90d"),
        (["revoke", "qs_" + "a" * 43], "no such key"),
        (["list", "--data-dir", "elsewhere"], "is running on elsewhere"),
    ],
)
def test_a_mistake_is_named(keys, arguments, message):
    with pytest.raises(CommandError, match=message):
        keys(*arguments)


def test_an_unreachable_postgres_is_named_without_its_password(keys):
    with closed_port() as port, pytest.raises(CommandError, match=r"postgres\.url") as caught:
        keys("list", url=f"postgresql://u:hidden@127.0.0.1:{port}/d")
    assert "hidden" not in str(caught.value)


@pytest.mark.parametrize(
    ("auth", "options", "loopback_only"),
    [("keys", [], False), ("none", [], True), ("none", ["--allow-unauthenticated"], False)],
)
def test_only_an_api_without_keys_is_kept_to_loopback(auth, options, loopback_only):
    # It stops at the bind, since a test listens on nothing but loopback.
    script = (
        "import socket, sys; from queue_service.cli import main\n"
        "socket.create_server = lambda address, **_: sys.exit(f'bound {address[0]}')\n"
        "main()"
    )
    command = [sys.executable, "-P", "-c", script, "api", "--host", "0.0.0.0", *options]
    done = subprocess.run(command, env={"QS_AUTH": auth}, capture_output=True, text=True)
    assert ("--allow-unauthenticated" if loopback_only else "bound 0.0.0.0") in done.stderr
