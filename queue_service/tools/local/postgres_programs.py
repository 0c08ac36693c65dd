"""Find Postgres's programs, and a way to run them when the user is root."""

import glob
import os
import pwd
import re
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from queue_service.settings.postgres import OLDEST_MAJOR
from queue_service.tools.local import StackError, conda
from queue_service.tools.local.children import Children
from queue_service.tools.local.folder import DataFolder

DOWNLOADED_MAJOR = 18
# Distributions keep the server's programs off PATH.
USUAL_FOLDERS = (
    "/usr/lib/postgresql/*/bin",
    "/usr/pgsql-*/bin",
    "/opt/homebrew/opt/postgresql@*/bin",
    "/usr/local/opt/postgresql@*/bin",
)


async def provide_postgres(children: Children, folder: DataFolder) -> Path:
    """Return Postgres's bin folder. If there is data, it is for that data's major version."""
    stamp = folder.path / "postgres" / "data" / "PG_VERSION"
    needed = int(stamp.read_text()) if stamp.exists() else None
    found = {
        major: bin_folder
        for bin_folder in _places()
        if (major := _major(bin_folder)) >= OLDEST_MAJOR
    }
    if (major := needed or max(found, default=DOWNLOADED_MAJOR)) in found:
        return found[major]
    reason = f", which made the data in {stamp.parent}" if needed else ""
    return await conda.provide(children, f"postgresql={major}", f"Postgres {major}{reason}") / "bin"


def account() -> pwd.struct_passwd | None:
    """The user to run Postgres as if we are root, which it refuses. Otherwise None."""
    if os.geteuid() != 0:
        return None
    users = {user.pw_name: user for user in pwd.getpwall()}
    if found := users.get("postgres") or users.get("nobody"):
        return found
    raise StackError("Postgres refuses root, and there is no user `postgres` or `nobody`.")


def launcher(programs: Path, home: Path) -> list[str]:
    """The prefix for a Postgres command, with the least privilege that reaches both folders."""
    if (user := account()) is None:
        return []
    if not shutil.which("setpriv"):
        raise StackError("Postgres refuses root. Run as another user, or install util-linux.")
    plain = ["setpriv", f"--reuid={user.pw_uid}", f"--regid={user.pw_gid}", "--clear-groups"]
    # Either may be under a private folder such as /root. Containers allow only the second.
    for extra in ([], _with_capability("dac_read_search"), _with_capability("dac_override")):
        probe = [*plain, *extra, "test", "-x", str(programs / "postgres"), "-a", "-w", str(home)]
        if subprocess.run(probe, capture_output=True).returncode == 0:
            return [*plain, *extra]
    raise StackError(
        f"Postgres refuses root, and the user {user.pw_name} can't reach {home} and {programs}. "
        "Run as another user, or choose a --data-dir and XDG_CACHE_HOME that it can reach."
    )


def _with_capability(capability: str) -> list[str]:
    # Without the secure bit, access(2) would ignore the capability.
    kept = [f"--inh-caps=+{capability}", f"--ambient-caps=+{capability}"]
    return [*kept, "--securebits=+no_setuid_fixup"]


def _places() -> Iterator[Path]:
    """Yield folders that may hold the programs. If two have the same version, the later wins."""
    yield from (prefix / "bin" for prefix in conda.installed("postgresql-*"))
    for pattern in USUAL_FOLDERS:
        yield from map(Path, glob.glob(pattern))  # noqa: PTH207
    if initdb := shutil.which("initdb"):
        yield Path(initdb).resolve().parent


def _major(bin_folder: Path) -> int:
    try:
        shown = subprocess.run(
            [bin_folder / "postgres", "--version"], capture_output=True, timeout=30
        )
    except (OSError, subprocess.TimeoutExpired):
        return 0
    match = re.search(rb"\(PostgreSQL\) (\d+)", shown.stdout)
    return int(match[1]) if match and (bin_folder / "initdb").exists() else 0
