"""schemathesis on every route. FUZZ_EXAMPLES, FUZZ_SEED and FUZZ_PHASES change the run."""

import os
import subprocess
import sys

CHECKS = (
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_headers_conformance",
    "response_schema_conformance",
    "ignored_auth",
)
BULK_ERASE = "/v1/requests/erase"
CONFIG = """
[dictionaries.ids]
values = {ids}

[parameters]
"path.request_id" = {{ dictionary = "ids", probability = 0.7 }}
"query.after" = {{ dictionary = "ids", probability = 0.3 }}
"""


def fuzz(command, folder):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    print(done.stdout, done.stderr)
    assert done.returncode == 0


def test_no_call_gets_a_500_or_an_undocumented_reply(new_service, tmp_path):
    # Without delivery, so that no generated webhook is ever dialled.
    service = new_service(auth="keys", without=["delivery"])
    ended = service.client.map(["Hi"] * 30, max_tokens=4, webhook="http://127.0.0.1:9")
    (tmp_path / "schemathesis.toml").write_text(CONFIG.format(ids=[status.id for status in ended]))
    command = [
        *(sys.executable, "-m", "schemathesis.cli", "run", f"{service.url}/openapi.json"),
        f"--header=Authorization: Bearer {service.key}",
        f"--checks={','.join(CHECKS)}",
        f"--max-examples={os.environ.get('FUZZ_EXAMPLES', 10)}",
        f"--seed={os.environ.get('FUZZ_SEED', 1)}",
        f"--phases={os.environ.get('FUZZ_PHASES', 'examples,coverage,fuzzing')}",
        "--generation-database=none",
        "--suppress-health-check=all",
        "--request-timeout=20",
        "--no-color",
    ]
    # A bulk erase comes last, since it leaves the other routes no request to work on.
    fuzz([*command, f"--exclude-path={BULK_ERASE}"], tmp_path)
    # The generated calls got past the checks, and reached the ledger.
    [made] = service.sql("SELECT count(*) AS all, count(retry_of) AS retries FROM ledger.requests")
    assert made["all"] > 30
    assert made["retries"] > 0
    fuzz([*command, f"--include-path={BULK_ERASE}"], tmp_path)
