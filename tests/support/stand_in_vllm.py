"""A stand-in for the `vllm` command, which serves the simulated engine on its socket.

Its own flags come first: `stand_in_vllm.py [--simulated JSON] [--report FILE] serve WEIGHTS …`.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from queue_service.engines.simulated import server

FAILED_START = """\
(EngineCore pid=7) ERROR 01-01 [core.py:9] Traceback (most recent call last):
(EngineCore pid=7) ERROR 01-01 [core.py:9] ValueError: No available memory for the cache blocks.
(APIServer pid=6) RuntimeError: Engine core initialization failed. See root cause above.
Goodbye."""
ERROR_WITH_A_PROMPT = f"""\
Traceback (most recent call last):
  File "/vllm/serving.py", line 9, in run
ValueError: can't read {{'content': "it's private {"private " * 5000}"}}
private
INFO:     The end."""

parser = argparse.ArgumentParser(allow_abbrev=False)
for flag in ("--report", "--uds", "--served-model-name"):
    parser.add_argument(flag)
parser.add_argument("--simulated", default="{}")
parser.add_argument("verb", choices=["serve"])
parser.add_argument("weights")
options, _ = parser.parse_known_args()

if options.report:
    # Like vLLM's engine core, this child does not watch its parent.
    core = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(120)"])
    report = {"pids": [os.getpid(), core.pid], "socket": options.uds, "group": os.getpgrp()}
    report |= {"words": sys.argv, "offline": os.environ.get("HF_HUB_OFFLINE")}
    temporary = Path(f"{options.report}.draft")
    temporary.write_text(json.dumps(report))
    temporary.rename(options.report)
if options.weights == "s3://too-large":
    sys.exit(FAILED_START)
if options.weights == "s3://never-ready":
    time.sleep(120)
signal.signal(signal.SIGUSR1, lambda *_: print(ERROR_WITH_A_PROMPT, flush=True))
server.main(
    ["--uds", options.uds, "--model", options.served_model_name, "--args", options.simulated]
)
