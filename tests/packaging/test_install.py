"""The project installs, and does its job, outside the checkout."""

import os
import subprocess
import zipfile

import pytest

pytestmark = pytest.mark.timeout(600)

PLACES = {
    "queue_service": "queue_service",
    "api": "queue_service/api",
    "consumers": "queue_service/consumers",
    "migrations": "queue_service/migrations",
}


def run(*command, cwd):
    # These installs have no bytecode yet, and many processes would compile the same files.
    unset = ("PYTHONDONTWRITEBYTECODE", "PYTHONPATH")
    environment = {name: value for name, value in os.environ.items() if name not in unset}
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)


def test_the_wheel_has_one_top_level_name_and_every_source_file(wheel, checkout):
    sources = {
        f"{place}/{file.relative_to(checkout / folder)}"
        for folder, place in PLACES.items()
        for file in (checkout / folder).rglob("*")
        if file.is_file()
    }
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == sources


def test_a_bare_install_is_light_and_lives_beside_an_applications_api(install, wheel, tmp_path):
    programs = install(wheel)
    installed = {path.name.lower() for path in programs.parent.glob("lib/*/site-packages/*")}
    assert "queue_service" in installed
    assert installed & {"ray", "torch", "sqlalchemy", "fastapi"} == set()

    (tmp_path / "api").mkdir()
    (tmp_path / "api/__init__.py").write_text("NAME = 'the application'")
    (tmp_path / "main.py").write_text(
        "import api\n"
        "from queue_service import AsyncClient, Client, submit, verify_webhook\n"
        "from queue_service.kafka import Producer\n"
        "print(api.NAME)"
    )
    done = run(programs / "python", "main.py", cwd=tmp_path)
    assert done.stdout == "the application\n", done.stderr

    assert run(programs / "queue-service", "--help", cwd=tmp_path).returncode == 0
    refused = run(programs / "queue-service", "dev", cwd=tmp_path)
    assert refused.returncode != 0
    assert "[local]" in refused.stderr
    assert "Traceback" not in refused.stderr


@pytest.mark.long
def test_the_wheel_answers_a_prompt_with_the_real_model(install, wheel, tmp_path):
    programs = install(f"queue-service[local] @ {wheel.as_uri()}")
    # Neither may be taken for ours, by any process of the stack.
    for name in ("api", "queue_service"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").write_text("raise SystemExit('the wrong package')")

    job = ["run", "What is the capital of France?", "--max-tokens", "8"]
    done = run(programs / "queue-service", *job, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert done.stdout.strip()
    assert "Starting" not in done.stdout


@pytest.mark.long
def test_a_git_url_installs_just_what_the_wheel_does(install, checkout, wheel, tmp_path):
    programs = install(f"queue-service @ git+{checkout.as_uri()}")
    [packages] = programs.parent.glob("lib/*/site-packages")
    with zipfile.ZipFile(wheel) as archive:
        for name in archive.namelist():
            if not name.endswith(".dist-info/RECORD"):  # The installer adds to it.
                assert (packages / name).read_bytes() == archive.read(name), name
    assert run(programs / "queue-service", "--help", cwd=tmp_path).returncode == 0
