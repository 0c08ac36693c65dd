import os
import shutil
import subprocess
import sys
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from uv import find_uv_bin

from tests.support import ROOT


@pytest.fixture(scope="session")
def pins():
    """Each package's version in constraints.txt."""
    text = (ROOT / "constraints.txt").read_text()
    lines = [Requirement(line) for line in text.splitlines() if not line.startswith("#")]
    return {pin.name: next(iter(pin.specifier)).version for pin in lines}


@pytest.fixture(scope="session")
def uv():
    environment = {"UV_SYSTEM_CERTS": "1", **os.environ}
    if metadata.version("torch").endswith("+cpu"):
        environment["UV_TORCH_BACKEND"] = "cpu"  # The build that is already in uv's cache.

    def run(*arguments):
        subprocess.run([find_uv_bin(), "--quiet", *arguments], env=environment, check=True)

    return run


@pytest.fixture(scope="session")
def checkout(tmp_path_factory):
    """A new repository of the working tree's files, so that a build leaves nothing in ours."""
    copy = tmp_path_factory.mktemp("checkout")
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0"):
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message=Copy"]):
        subprocess.run([*git, *step], cwd=copy, check=True, capture_output=True)
    return copy


@pytest.fixture(scope="session")
def wheel(tmp_path_factory, uv, checkout):
    """Built from the source archive, which shows that the archive is complete too."""
    built = tmp_path_factory.mktemp("dist")
    uv("build", "--python", sys.executable, "--out-dir", built, checkout)
    return next(built.glob("*.whl"))


@pytest.fixture
def install(tmp_path, uv):
    """Install a requirement into a new environment, and return its bin folder."""
    venv = tmp_path / "venv"

    def run(requirement):
        uv("venv", "--no-project", "--python", sys.executable, venv)
        constraints = (ROOT / "constraints.txt").as_uri()
        uv("pip", "install", "--python", venv, "--constraints", constraints, requirement)
        return venv / "bin"

    yield run
    shutil.rmtree(venv, ignore_errors=True)
