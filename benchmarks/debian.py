"""Programs that conda-forge lacks, from the distribution's packages: no root, and no service."""

import shutil
import subprocess
import tempfile
from pathlib import Path

import filelock

from queue_service.tools.local.folder import cache_folder


def cached(name, make):
    """A path in the user's cache. `make` gets a scratch folder, and returns what is to be kept."""
    kept = cache_folder() / "tests" / name
    kept.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{kept}.lock"):
        if not kept.exists():
            with tempfile.TemporaryDirectory(dir=kept.parent) as work:
                make(Path(work)).rename(kept)
    return kept


def unpack(work, package, needs=()):
    """The files of a package, and of those that it needs whose names start with any of `needs`."""
    if not shutil.which("apt-get"):
        raise RuntimeError(f"The tests need the programs of {package} on PATH.")
    # With lists of its own, since the machine's may be empty and only root can fill them.
    (work / "lists/partial").mkdir(parents=True)
    own = [f"-oDir::State::Lists={work}/lists", f"-oDir::Cache={work}", "-oAPT::Sandbox::User=root"]
    subprocess.run(["apt-get", *own, "update"], timeout=300, capture_output=True)
    needed = {
        n for n in output("apt-cache", *own, "depends", package).split() if n.startswith(needs)
    }
    output("apt-get", *own, "download", package, *needed, cwd=work)
    for file in work.glob("*.deb"):
        output("dpkg-deb", "--extract", file, work / "root")
    return work / "root"


def output(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    if done.returncode:
        raise RuntimeError(f"{command} failed:\n{done.stdout}{done.stderr}")
    return done.stdout
