"""The stack kills its own processes, and no others."""

import os
import shutil
import subprocess

import psutil
import pytest

from queue_service.tools.local import processes
from queue_service.tools.local.children import Command, children_of
from queue_service.tools.local.folder import DataFolder
from tests.support.dev_process import eventually, runs


@pytest.fixture
def other_process():
    environment = os.environ | {processes.MARK: "another-run/kafka"}
    with subprocess.Popen(["sleep", "100"], env=environment, start_new_session=True) as process:
        yield process
        process.kill()


def test_another_process_that_reuses_a_recorded_pid_is_left_alone(tmp_path, other_process):
    pid, started = processes.identify(other_process.pid)
    earlier = (pid, started - 60)
    run = processes.Run("this-run", earlier, str(tmp_path / "scratch"), "", {"kafka": earlier})
    folder = DataFolder(tmp_path)
    (folder.subfolder("state") / "run.json").write_text(run.to_json())
    with children_of(folder):
        pass
    assert other_process.poll() is None


def test_a_copy_of_a_live_folder_leaves_the_original_alone(tmp_path):
    with children_of(DataFolder(tmp_path / "original")) as children:
        child = children.spawn("part", Command(["sleep", "100"]))
        shutil.copytree(tmp_path / "original", tmp_path / "copy")
        with children_of(DataFolder(tmp_path / "copy")):
            pass
        assert child.poll() is None
    assert child.poll() is not None


@pytest.mark.parametrize("escape", ["setsid sleep 100", "env -i sleep 100"])
def test_a_grandchild_that_lost_its_parent_is_still_ended(tmp_path, escape):
    note = tmp_path / "pid"
    script = f"({escape} & echo $! > pid); exec sleep 100"
    with children_of(DataFolder(tmp_path / "data")) as children:
        children.spawn("part", Command(["sh", "-c", script], cwd=tmp_path))
        grandchild = psutil.Process(int(eventually(lambda: note.exists() and note.read_text())))
        eventually(lambda: grandchild.name() == "sleep")
    assert not runs(grandchild)
