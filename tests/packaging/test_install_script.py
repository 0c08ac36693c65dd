"""`scripts/install` on a machine that can't reach torch's CPU index."""

import os
import shutil
import subprocess
import venv

from uv import find_uv_bin

from tests.support import ROOT
from tests.support.service import closed_port

# The real uv answers the probe. The install itself is only recorded.
UV = """#!/bin/sh
case "$*" in *--version* | *--dry-run*) exec {real} "$@" ;; esac
echo "$@" >{record}
"""


def test_a_second_install_does_not_ask_an_index_that_is_out_of_reach(tmp_path, pins):
    (tmp_path / "scripts").mkdir()
    for name in ("scripts/install", "constraints.txt", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path / name)
    venv.create(tmp_path / ".venv", symlinks=True)
    [packages] = tmp_path.glob(".venv/lib/*/site-packages")
    torch = packages / f"torch-{pins['torch']}.dist-info"
    torch.mkdir()
    (torch / "METADATA").write_text(f"Metadata-Version: 2.1\nName: torch\nVersion: {pins['torch']}")
    uv = tmp_path / f"queue-service/uv-{pins['uv']}/bin/uv"
    uv.parent.mkdir(parents=True)
    uv.write_text(UV.format(real=find_uv_bin(), record=tmp_path / "record"))
    uv.chmod(0o755)

    with closed_port() as port:
        environment = {
            "PATH": os.environ["PATH"],
            "XDG_CACHE_HOME": str(tmp_path),
            "HTTPS_PROXY": f"http://127.0.0.1:{port}",
        }
        subprocess.run([tmp_path / "scripts/install", "test"], env=environment, check=True)

    arguments = (tmp_path / "record").read_text()
    assert "--group test" in arguments
    assert "--torch-backend" not in arguments
