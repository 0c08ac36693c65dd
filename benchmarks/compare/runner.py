"""Run trials one at a time, each in a process of its own, and keep their figures."""

import json
import subprocess
import sys
import tempfile
import time
from functools import cached_property
from pathlib import Path
from typing import Any

from benchmarks.compare.measures import AGED, AGED_REQUESTS, Trial

Figures = dict[str, Any]

_ROOT = Path(__file__).parents[2]
_TRIAL_SECONDS = 1800
_SHOWN_BYTES = 4000


class Runner:
    def __init__(self, scratch: Path, scale: float, aged: Path | None) -> None:
        self._scratch = scratch
        self._scale = scale
        self._aged = aged or scratch / "aged"
        self.ageing: Figures = {}
        """The size of the aged ledger, once a trial has used it."""

    @cached_property
    def peers_python(self) -> Path:
        folder = subprocess.check_output([_ROOT / "scripts" / "install", "peers"], text=True)
        return Path(folder.strip(), "bin", "python")

    def run(self, trial: Trial, seed: int) -> dict[str, Figures]:
        """By side. One trial may time several, and that of a peer that is missing times none."""
        data = [f"--data={self._aged_folder}"] if trial.is_aged else []
        figures = self._run(trial, f"--seed={seed}", *data)
        if "seconds" in figures or "delays" in figures:
            sides = {trial.name.removesuffix(AGED): figures}
        else:
            sides = figures
        remarks = ["aged ledger"] * trial.is_aged + [trial.remark] * bool(trial.remark)
        for side in sides.values():
            side["title"] = ", ".join([side.get("title", trial.name), *remarks])
            side["is_peer"] = trial.is_peer or side.get("is_peer", False)
        return {name + AGED * trial.is_aged: side for name, side in sides.items()}

    @cached_property
    def _aged_folder(self) -> Path:
        """Its figures are written last, and so show that it is whole."""
        record = self._aged / "aged.json"
        if not self._aged.exists():
            figures = self._run(Trial("ageing", "ageing", AGED_REQUESTS), f"--data={self._aged}")
            record.write_text(json.dumps(figures))
        self.ageing = json.loads(record.read_text()) if record.exists() else {}
        if self.ageing.get("requests") != self._scaled(AGED_REQUESTS):
            raise SystemExit(f"{self._aged} was not aged to the end at this --scale. Delete it.")
        return self._aged

    def _scaled(self, requests: int) -> int:
        return max(round(requests * self._scale), 2)

    def _run(self, trial: Trial, *options: str) -> Figures:
        out, started = self._scratch / "figures.json", time.monotonic()
        module, *arguments = trial.command.split()
        python = self.peers_python if trial.is_peer else sys.executable
        command = [python, "-m", f"{__package__}.{module}", *arguments, *options, f"--out={out}"]
        command.append(f"--requests={self._scaled(trial.requests)}")
        # Not a pipe, which would be waited on for as long as any stray process holds it.
        with tempfile.TemporaryFile() as log:
            ended = subprocess.run(
                command, cwd=_ROOT, stdout=log, stderr=log, timeout=_TRIAL_SECONDS
            )
            if ended.returncode:
                log.seek(max(log.tell() - _SHOWN_BYTES, 0))
                raise SystemExit(f"{log.read().decode(errors='replace')}\n{trial.command} failed.")
        print(f"  {trial.name}: {time.monotonic() - started:.0f} s", file=sys.stderr, flush=True)
        return dict(json.loads(out.read_text()))
