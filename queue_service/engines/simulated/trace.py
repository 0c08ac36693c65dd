"""A record of every token that a process generated, from which a chaos run counts repeated work."""

import hashlib
import os
import time
from pathlib import Path


class Trace:
    """Lines of time, prompt, first index and end index. Unbuffered, so that kill -9 loses none."""

    def __init__(self, folder: str) -> None:
        Path(folder).mkdir(parents=True, exist_ok=True)
        self._file = Path(folder, f"{os.getpid()}.tsv").open("ab", buffering=0)  # noqa: SIM115

    def note(self, prompt: str, first: int, end: int) -> None:
        name = hashlib.sha256(prompt.encode()).hexdigest()[:16]
        self._file.write(f"{time.time():.6f}\t{name}\t{first}\t{end}\n".encode())

    def close(self) -> None:
        self._file.close()
