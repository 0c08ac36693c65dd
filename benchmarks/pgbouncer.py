"""A real PgBouncer in transaction mode, with stock settings otherwise.

`python -m benchmarks.pgbouncer` prints the path of the program. Where the machine has none, it
unpacks the distribution's package into the user's cache, which takes no root and starts no service.
"""

import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path
from urllib.parse import urlsplit

from benchmarks.debian import cached, unpack
from queue_service.tools.local import ports, postgres_programs
from queue_service.tools.local.ports import HOST


def provide():
    if found := shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin"):
        return Path(found)
    libraries = ("libevent", "libc-ares", "libcares")
    return (
        cached("pgbouncer", lambda work: unpack(work, "pgbouncer", libraries))
        / "usr/sbin/pgbouncer"
    )


class Pooler:
    """Stands before every database of the server at `url`."""

    def __init__(self, url, **options):
        server = urlsplit(url)
        self.port = ports.free_port()
        self.folder = Path(tempfile.mkdtemp(prefix="qs-pooler-"))
        (self.folder / "users").write_text(f'"{server.username}" "{server.password}"\n')
        self.options = {
            "listen_addr": HOST,
            "listen_port": self.port,
            "unix_socket_dir": "",
            "auth_type": "scram-sha-256",
            "auth_file": self.folder / "users",
            "pool_mode": "transaction",
        } | options
        self._databases = f"* = host={server.hostname} port={server.port}"
        self._process = None

    def before(self, url):
        """The URL that reaches the same database through the pooler."""
        parts = urlsplit(url)
        login = parts.netloc.rpartition("@")[0]
        return parts._replace(netloc=f"{login}@{HOST}:{self.port}").geturl()

    def start(self):
        lines = ["[databases]", self._databases, "[pgbouncer]"]
        lines += [f"{name} = {value}" for name, value in self.options.items()]
        (self.folder / "pgbouncer.ini").write_text("\n".join(lines) + "\n")
        program = provide()
        command = [program, self.folder / "pgbouncer.ini"]
        if user := postgres_programs.account():  # It refuses to stay root.
            for path in [self.folder, *self.folder.iterdir()]:
                os.chown(path, user.pw_uid, user.pw_gid)
            command += ["--user", user.pw_name]
        libraries = ":".join(map(str, program.parent.parent.glob("lib/*-linux-gnu")))
        with (self.folder / "log").open("ab") as log:
            self._process = subprocess.Popen(
                command, env={"LD_LIBRARY_PATH": libraries}, stdout=log, stderr=log
            )
        deadline = time.monotonic() + 30
        while self._process.poll() is None and not ports.is_listening(self.port):
            assert time.monotonic() < deadline, "PgBouncer did not start listening."
            time.sleep(0.02)
        assert self._process.poll() is None, (self.folder / "log").read_text()

    def kill(self):
        self._process.kill()
        self._process.wait()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()
        shutil.rmtree(self.folder)


if __name__ == "__main__":
    print(provide())
