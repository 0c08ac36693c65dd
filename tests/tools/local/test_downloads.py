"""A download that fails says why, once, and stops no other."""

import os
import subprocess
import sys

import pytest

from queue_service.tools.local import conda
from queue_service.tools.local.folder import cache_folder
from tests.support.dev_process import SERVICE
from tests.support.hub import open_hub

MIRROR = (
    "<settings><mirrors><mirror><id>m</id><mirrorOf>*</mirrorOf><url>{}</url></mirror></mirrors>"
    "</settings>"
)


@pytest.mark.parametrize("command", [["dev", "--prepare"], ["run", "Hi"]], ids=["prepare", "run"])
@pytest.mark.long
def test_a_failed_download_does_not_stop_the_others(tmp_path, command):
    cache = tmp_path / "cache"
    (cache / "queue-service").mkdir(parents=True)
    if (programs := cache_folder() / "programs").exists():
        (cache / "queue-service/programs").symlink_to(programs)
    config = tmp_path / "settings.yaml"
    config.write_text("models: [{name: a, weights: org/absent}, {name: b, weights: org/name}]")
    with open_hub(tmp_path / "home") as hub:
        hub.publish(
            "org/name", dict.fromkeys(("config.json", "vocab.txt", "model.safetensors"), "1")
        )
        hub.lacks = {"tree"}
        (tmp_path / ".m2").mkdir()
        (tmp_path / ".m2/settings.xml").write_text(MIRROR.format(hub.env["HF_ENDPOINT"]))
        env = hub.env | {"XDG_CACHE_HOME": str(cache), "MAVEN_OPTS": f"-Duser.home={tmp_path}"}
        done = subprocess.run(
            [*SERVICE, *command, "--config", config],
            env=os.environ | env,
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
    said = done.stderr
    assert done.returncode == 1, said
    assert said.count("Can't download Kafka") == said.count("Could not find artifact") == 1, said
    assert said.count("answered 404") == said.count("needs HF_TOKEN.") == 1, said
    assert not any(noise in said for noise in ("\x1b", "x1b", "[ERROR]", "Traceback")), said
    assert list(hub.cache.glob("models--org--name/snapshots/*/model.safetensors"))


def test_a_crash_in_pythons_shutdown_cannot_fail_a_finished_install(tmp_path):
    prefix = tmp_path / "queue-service/programs/tool"
    prefix.mkdir(parents=True)
    (prefix / conda.COMPLETE).touch()
    program = (
        "import atexit, os, runpy; atexit.register(os._exit, 139);"
        f"runpy.run_module({conda.__name__!r}, run_name='__main__')"
    )
    env = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    printed = subprocess.check_output([sys.executable, "-c", program, "tool"], env=env, text=True)
    assert printed == f"{prefix}/bin\n"
