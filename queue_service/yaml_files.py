"""Read a YAML or JSON file that a person wrote, and say clearly what is wrong with it."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from yaml.constructor import ConstructorError

from queue_service import wording

MAX_FILE_BYTES = 1 << 20
_QUOTE_IT = 'A value that holds {{ … }} needs quotes around it, as in prompt: "{{ text }}"'
_CUT_TEMPLATE = re.compile(r"[ \t]+#\{\{")
_NAMES_A_VALUE = re.compile("constructor for the tag|undefined alias|undefined tag handle")


class YamlFileError(ValueError):
    """The file can't be read. The message names it."""


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, where YAML would let the last one win in silence."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                problem = f"the key {wording.quoted(key.value)} is given twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)

    def construct_scalar(self, node: Any) -> Any:
        """In `prompt: Ticket #{{ id }}`, YAML would drop the end in silence."""
        if _CUT_TEMPLATE.match(node.end_mark.buffer, node.end_mark.pointer):
            problem = "the # starts a comment"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.end_mark)
        return super().construct_scalar(node)


def read_yaml(path: Path, what: str, *, last_key_wins: bool = False) -> Any:
    """The document in `path`. `what` names it in errors, such as "the settings"."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise YamlFileError(f"{path} is larger than 1 MiB, the limit for {what}.")
        return _parse(data, yaml.SafeLoader if last_key_wins else _Loader)
    except OSError as error:
        raise YamlFileError(f"Can't read {what} in {path}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        raise YamlFileError(_describe(error, path, data)) from None
    except yaml.YAMLError:
        raise YamlFileError(f"{path} is not plain text in UTF-8. Save it as UTF-8.") from None
    except RecursionError:
        raise YamlFileError(f"{path} is nested too deeply to be {what}.") from None


def _parse(data: bytes, loader: type[yaml.SafeLoader]) -> Any:
    # YAML 1.1 refuses JSON's tabs, reads 1e-3 as text, and splits an escaped emoji in two.
    with suppress(ValueError):
        return json.loads(data, object_pairs_hook=_without_repeats)
    try:
        return yaml.load(data, loader)
    except ValueError as error:
        raise ConstructorError(problem=f"a date or number is impossible ({error})") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(document := dict(pairs)) < len(pairs):
        raise ValueError("left to the YAML reader, which knows the line")
    return document


def _hint(lines: list[str]) -> str:
    """For the line at which YAML gave up, which is the last. The cause is often the one before."""
    if any(":\xa0" in line or line.lstrip(" ").startswith("\xa0") for line in lines):
        return " Here or just before is a no-break space, as in text copied from a web page."
    if any(line.lstrip().startswith("//") for line in lines):
        return " A comment starts with #, and not with //."
    return f" {_QUOTE_IT}." if re.search(r"\{[{%]", "".join(lines[-1:])) else ""


def _describe(error: yaml.MarkedYAMLError, path: Path, data: bytes) -> str:
    """Not str(error): that quotes the line, which may hold a password."""
    problem = error.problem or ""
    if _NAMES_A_VALUE.search(problem):
        problem = "a value that starts with ! or * needs quotes around it"
    if error.problem_mark is None:
        return f"{path} is not valid YAML: {problem}."
    number = error.problem_mark.line
    lines = data.decode(json.detect_encoding(data), "replace").splitlines()
    hint = _hint(["", *lines, ""][number : number + 2])
    return f"{path}, line {number + 1} is not valid YAML: {problem}.{hint}"
