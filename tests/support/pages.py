"""Run the examples of a page of the docs."""

import os
import re
import subprocess
import sys
from pathlib import Path

from tests.support import ROOT

CODE_BLOCK = re.compile(r"^(<!-- not run -->\n)?```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)
# The shell passes its variables on, as a terminal would to the next example.
_RUNNERS = {
    "sh": lambda code: ["bash", "-euo", "pipefail", "-c", f"{code}\nenv -0 > .variables"],
    "python": lambda code: [sys.executable, "-c", code],
}


def run_examples(page, url, folder, on_yaml=lambda _: None):
    """Return how many ran. A `text` block must be part of the output of the example before it."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"QS_URL": url, "PATH": path, "no_proxy": "127.0.0.1"}
    text = (ROOT / page).read_text().replace("http://127.0.0.1:8000", url)
    outputs = []
    for is_skipped, language, code in CODE_BLOCK.findall(text):
        if language == "text":
            assert code.strip() in outputs[-1]
        elif language == "yaml":
            on_yaml(code)
        elif language in _RUNNERS and not is_skipped:
            done = subprocess.run(
                _RUNNERS[language](code),
                cwd=folder,
                env=environment,
                capture_output=True,
                text=True,
                timeout=100,
            )
            assert done.returncode == 0, f"{code}\n{done.stderr}"
            outputs.append(done.stdout)
            if language == "sh":
                pairs = (folder / ".variables").read_text().split("\0")[:-1]
                environment = dict(pair.split("=", 1) for pair in pairs)
    return len(outputs)
