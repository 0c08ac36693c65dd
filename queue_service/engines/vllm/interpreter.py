"""Find the Python of the environment that vLLM is installed in."""

import re
import shutil
from pathlib import Path

from queue_service.engines.protocol import EngineDeadError
from queue_service.engines.vllm import launcher

_PYTHON = re.compile(r"python[\d.]*t?")
_MAX_LINE = 4096


def launched(words: list[str]) -> list[str]:
    """The words that run the launcher, on the Python that `words` would run vLLM on."""
    # -P, or the modules beside the script could shadow others of the same name.
    script = ["-P", launcher.__file__]
    for at, word in enumerate(words):
        if _PYTHON.fullmatch(Path(word).name):
            return [*words[: at + 1], *script]
        if Path(word).name == "vllm" and at == len(words) - 1:
            # A wrapper, such as `uv run`, finds a bare name on a PATH of its own.
            return [*words[:at], "python" if at and word == "vllm" else _python_of(word), *script]
    raise EngineDeadError(
        "On several hosts, the engine's `command` must end in `vllm`, or name vLLM's Python."
    )


def _python_of(script: str) -> str:
    if not (found := shutil.which(script)):
        raise EngineDeadError(f"Can't start vLLM: there is no program {script}.")
    with Path(found).open("rb") as file:
        named = file.readline(_MAX_LINE).decode(errors="replace").removeprefix("#!").split()
    if named and _PYTHON.fullmatch(Path(named[0]).name):
        return named[0]
    # Installers write a shell script where the path is long or has a space.
    if beside := shutil.which("python", path=Path(found).resolve().parent):
        return beside
    raise EngineDeadError(f"Can't tell which Python runs {found}: set `command` to that Python.")
