"""Log every token that a process generates, so that a chaos run can count repeated work."""

import hashlib
import os
import time
from pathlib import Path


class TokenTrace:
    """A TSV file of time, prompt hash, first and end index. Unbuffered, to survive kill -9."""

    def __init__(self, folder: str) -> None:
        Path(folder).mkdir(parents=True, exist_ok=True)
        self._file = Path(folder, f"{os.getpid()}.tsv").open("ab", buffering=0)  # noqa: SIM115

    def record(self, prompt: str, first: int, end: int) -> None:
        name = hashlib.sha256(prompt.encode()).hexdigest()[:16]
        self._file.write(f"{time.time():.6f}\t{name}\t{first}\t{end}\n".encode())

    def close(self) -> None:
        self._file.close()
