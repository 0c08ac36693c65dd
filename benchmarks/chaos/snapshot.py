"""The copy of the service's code that a run uses, and the ways to break its fence."""

import compileall
import importlib.util
import shutil
import sys
from pathlib import Path

from queue_service.tools.local import StackError

STAND_IN = "stand_in_vllm.py"
BREAKS = ("token", "overwrite")

_PACKAGES = ("", ".api", ".consumers", ".migrations")
_GUARD = " AND q.claim = g.token"
_OVERWRITE = '''

_finish_once = finish


async def finish(database, completions):
    count = await _finish_once(database, completions)
    statement = """
        UPDATE ledger.results x SET response = g.response
        FROM unnest($1::bigint[], $2::bytea[]) AS g (seq, response)
        WHERE x.seq = g.seq AND x.response <> g.response
    """
    if completions:
        await database.fetch(statement, *zip(*((c.claim.seq, c.response) for c in completions)))
    return count
'''


def copy_code(folder: Path, broken: str | None) -> None:
    """Lay the code out as installed, for PYTHONPATH. Later edits to the tree can't reach it."""
    for name in (f"queue_service{package}" for package in _PACKAGES):
        spec = importlib.util.find_spec(name)
        assert spec and spec.origin
        shutil.copytree(
            Path(spec.origin).parent,
            folder.joinpath(*name.split(".")),
            ignore=shutil.ignore_patterns("__pycache__"),
            dirs_exist_ok=True,
        )
    shutil.copy(Path(__file__).parents[2] / "tests" / "support" / STAND_IN, folder)
    if broken:
        _break_fence(folder / "queue_service" / "ledger" / "queue" / "completion.py", broken)
    if not compileall.compile_dir(folder, quiet=1):
        raise StackError(f"The code in {folder} does not compile on Python {sys.version}.")


def _break_fence(path: Path, how: str) -> None:
    source = path.read_text()
    if source.count(_GUARD) != 1:
        raise StackError(f"Can't break the fence: completion.py has no single {_GUARD!r}.")
    path.write_text(source.replace(_GUARD, "") + (_OVERWRITE if how == "overwrite" else ""))
