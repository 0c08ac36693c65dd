"""schemathesis on every route. FUZZ_EXAMPLES, FUZZ_SEED and FUZZ_PHASES change the run."""

import os
import subprocess
import sys

import pytest

from tests.support.batching import ended, line, start
from tests.support.sync_calls import sdk

CHECKS = (
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_headers_conformance",
    "response_schema_conformance",
    "ignored_auth",
)
# A pause would hold the calls that wait, and a bulk erase leaves the others nothing to work on.
LAST = ("/v1/pause", "/v1/requests/erase")
CONFIG = """
[dictionaries.ids]
values = {ids}
[dictionaries.responses]
values = {responses}
[dictionaries.batches]
values = {batches}
[dictionaries.files]
values = {files}

[parameters]
"path.request_id" = {{ dictionary = "ids", probability = 0.7 }}
"path.response_id" = {{ dictionary = "responses", probability = 0.7 }}
"path.batch_id" = {{ dictionary = "batches", probability = 0.7 }}
"path.file_id" = {{ dictionary = "files", probability = 0.7 }}
"body.input_file_id" = {{ dictionary = "files", probability = 0.7 }}
"query.after" = {{ dictionary = "ids", probability = 0.3 }}
"""


def fuzz(command, folder):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    print(done.stdout, done.stderr)
    assert done.returncode == 0


@pytest.mark.timeout(400)
@pytest.mark.long
@pytest.mark.parametrize("phases", ["examples,fuzzing", "coverage"])
def test_no_call_gets_a_500_or_an_undocumented_reply(new_service, tmp_path, phases):
    # Without delivery, so that no generated webhook is ever dialled.
    service = new_service(auth="keys", without=["delivery"])
    statuses = service.client.map(["Hi"] * 30, max_tokens=4, webhook="http://127.0.0.1:9")
    client = sdk(service)
    batches = [start(client, [line(1), line(2, top_p=9)]) for _ in range(5)]
    config = CONFIG.format(
        ids=[status.id for status in statuses],
        responses=[client.responses.create(input="Hi", background=True).id for _ in range(10)],
        batches=[ended(client, batch).id for batch in batches],
        files=[file.id for file in client.files.list()],
    )
    (tmp_path / "schemathesis.toml").write_text(config)
    command = [
        *(sys.executable, "-m", "schemathesis.cli", "run", f"{service.url}/openapi.json"),
        f"--header=Authorization: Bearer {service.key}",
        f"--checks={','.join(CHECKS)}",
        f"--max-examples={os.environ.get('FUZZ_EXAMPLES', 10)}",
        f"--seed={os.environ.get('FUZZ_SEED', 1)}",
        f"--phases={os.environ.get('FUZZ_PHASES', phases)}",
        "--generation-database=none",
        "--suppress-health-check=all",
        "--request-timeout=20",
        "--no-color",
    ]
    fuzz([*command, *(f"--exclude-path={path}" for path in LAST)], tmp_path)
    # The generated calls got past the checks, and reached the ledger.
    [made] = service.sql("SELECT count(*) AS all, count(retry_of) AS retries FROM ledger.requests")
    assert made["all"] > 50
    if "fuzzing" in phases:  # The coverage phase alone reaches no request that it can retry.
        assert made["retries"] > 0
    fuzz([*command, *(f"--include-path={path}" for path in LAST)], tmp_path)
