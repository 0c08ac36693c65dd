"""Install missing programs from conda-forge into the user's cache, without root.

`python -m queue_service.tools.local.conda SPEC` installs one and prints its bin folder.
"""

import asyncio
import os
import re
import shutil
import sys
from pathlib import Path

import filelock

from queue_service.tools.local import StackError, say
from queue_service.tools.local.children import PYTHON, Children, Command
from queue_service.tools.local.folder import cache_folder

COMPLETE = ".complete"


def prefix_of(spec: str) -> Path:
    return cache_folder() / "programs" / re.sub(r"\W+", "-", spec)


def installed(pattern: str) -> list[Path]:
    """The completed installs whose folder name matches a glob."""
    marks = (cache_folder() / "programs").glob(f"{pattern}/{COMPLETE}")
    return sorted(mark.parent for mark in marks)


async def provide(children: Children, spec: str, otherwise: str) -> Path:
    """Install `spec` if needed and return its prefix. `otherwise` names a manual alternative."""
    prefix = prefix_of(spec)
    if not (prefix / COMPLETE).exists():
        say(f"Downloading {spec} from conda-forge into {prefix}")
        name = f"install-{prefix.name}"
        if not await children.succeeds(name, Command([*PYTHON, "-m", __name__, spec])):
            failure = f"Can't download {spec}. Check the network, or install {otherwise}."
            raise StackError("\n  ".join([f"{failure} The cause:", *children.output(name)]))
    return prefix


async def _install(spec: str, prefix: Path) -> None:
    import rattler

    records = await rattler.solve(
        ["conda-forge"],
        [spec],
        gateway=rattler.Gateway(cache_dir=cache_folder() / "conda" / "index"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    packages = cache_folder() / "conda" / "packages"
    await rattler.install(records, prefix, cache_dir=packages, show_progress=False)


def _main(spec: str) -> int:
    prefix = prefix_of(spec)
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{prefix}.lock"):
        # Install in place: a prefix can't be moved, since its programs contain its path.
        if not (prefix / COMPLETE).exists():
            shutil.rmtree(prefix, ignore_errors=True)
            try:
                asyncio.run(_install(spec, prefix))
            except Exception as error:  # Rattler's errors have no common base class.
                say(f"{type(error).__name__}: {error}")
                return 1
            (prefix / COMPLETE).touch()
    print(prefix / "bin", flush=True)
    return 0


if __name__ == "__main__":
    # Rattler's threads often crash Python while it shuts down, so this skips the shutdown.
    os._exit(_main(sys.argv[1]))
