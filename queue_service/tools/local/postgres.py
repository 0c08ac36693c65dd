"""Postgres for the local stack."""

import os
import shutil
import signal
from contextlib import AbstractAsyncContextManager
from pathlib import Path

import asyncpg
import psutil

from queue_service.ledger.db.database import Database, open_database
from queue_service.settings import PostgresSettings
from queue_service.tools.local import ports, postgres_programs
from queue_service.tools.local.children import Children, Command
from queue_service.tools.local.folder import write_private
from queue_service.tools.local.ports import HOST
from queue_service.tools.local.supervisor import Component

SERVER_SETTINGS = {
    "listen_addresses": HOST,
    "unix_socket_directories": "",
    "max_connections": 300,
    # Its default leaves files in /dev/shm after a kill -9.
    "dynamic_shared_memory_type": "mmap",
    # An error's detail quotes the row, and a logged statement its parameters. Both hold prompts.
    "log_error_verbosity": "terse",
    "log_parameter_max_length": 0,
}
# The user's locale may not be installed, and must not decide how the ledger sorts.
POSTGRES_ENV = {"LC_ALL": "C"}


class Postgres(Component):
    """A private Postgres cluster, with a password that only the folder's owner can read."""

    name = "postgres"
    title = "Postgres"
    stop_signal = signal.SIGINT  # Its fast shutdown. SIGTERM would wait for every client.
    stop_seconds = 30

    def __init__(self, children: Children) -> None:
        super().__init__(children)
        self._port = ports.stable_port(self.folder, "postgres")
        self._password = self.folder.secret("postgres-password")
        self._home = self.folder.subfolder("postgres")
        self._data = self._home / "data"
        self.url = f"postgresql://postgres:{self._password}@{HOST}:{self._port}/postgres"

    async def prepare(self) -> Command:
        programs = await postgres_programs.provide_postgres(self.children, self.folder)
        _chown_to_postgres(self._home)
        launcher = postgres_programs.launcher(programs, self._home)
        if not self._data.exists():
            await self._create([*launcher, programs / "initdb"])
        self._data.chmod(0o700)  # Postgres rejects a looser mode, which copying may leave.
        self._remove_stale_lock()
        settings = SERVER_SETTINGS | {"port": self._port}
        options = [f"--{key}={value}" for key, value in settings.items()]
        arguments: list[str | Path] = [*launcher, programs / "postgres", "-D", self._data, *options]
        return Command(arguments, env=POSTGRES_ENV, cwd=self._home)

    async def is_ready(self) -> bool:
        try:
            connection = await asyncpg.connect(self.url, timeout=2, ssl=False)
        except (OSError, asyncpg.PostgresError, asyncpg.InterfaceError):
            return False
        await connection.close()
        return True

    def open_ledger(self) -> AbstractAsyncContextManager[Database]:
        return open_database(PostgresSettings.model_validate({"url": self.url}))

    async def _create(self, initdb: list[str | Path]) -> None:
        # Create elsewhere and then rename, so an interrupted initdb is never mistaken for data.
        temp, password = self._home / "new", self._home / "password"
        shutil.rmtree(temp, ignore_errors=True)
        write_private(password, self._password)
        _chown_to_postgres(password)
        options = ["--username=postgres", "--auth=scram-sha-256", "--pwfile=password"]
        options += ["--encoding=UTF8", "--locale=C", f"--pgdata={temp.name}"]
        command = Command([*initdb, *options], env=POSTGRES_ENV, cwd=self._home)
        await self.children.run(self.name, command, "Postgres can't create its cluster.")
        password.unlink()
        temp.rename(self._data)

    def _remove_stale_lock(self) -> None:
        """Remove a dead server's lock. Postgres would trust any process with that pid."""
        lock = self._data / "postmaster.pid"
        try:
            holder = psutil.Process(int(lock.read_bytes().split()[0]))
            is_held = holder.name() == "postgres" and Path(holder.cwd()) == self._data
        except psutil.AccessDenied:
            return  # Postgres decides.
        except (OSError, ValueError, IndexError, psutil.Error):
            is_held = False
        if not is_held:
            lock.unlink(missing_ok=True)


def _chown_to_postgres(path: Path) -> None:
    """When running as root, chown a file or a tree to the user that Postgres runs as."""
    user = postgres_programs.account()
    if user and path.stat().st_uid != user.pw_uid:
        for entry in [*path.rglob("*"), path]:
            os.lchown(entry, user.pw_uid, user.pw_gid)
