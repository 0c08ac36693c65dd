"""Read a hand-written YAML 1.2 or JSON file, with clear error messages."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import ScalarNode

from queue_service.base import wording

MAX_FILE_BYTES = 1 << 20
_QUOTE_IT = 'A value that holds {{ … }} needs quotes around it, as in prompt: "{{ text }}"'
_HASH_AND_TEXT = re.compile(r"[ \t]+#[^\s#].*")
_NAMES_A_VALUE = re.compile("constructor for the tag|undefined alias|undefined tag handle")
_OF_YAML_1_1 = ("timestamp", "value", "merge")
"""The YAML 1.1 types that the library still gives to a bare date, `=` and `<<`."""
_CODE = re.compile(r"[-+]?0[0-9b]|.*_")
"""Matches values such as 007 or 2027_01, which would lose characters as numbers."""


class YamlFileError(ValueError):
    """The file can't be read. The message names it."""


class _Constructor(SafeConstructor):
    """Keeps number-like and date-like text as text, and refuses YAML that would lose text."""

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        if isinstance(node, ScalarNode):
            if _is_cut_by_comment(node):
                problem = "the # starts a comment, unless the text has quotes around it"
                raise MarkedYAMLError(problem=problem, problem_mark=node.end_mark)
            kind = str(node.tag).removeprefix("tag:yaml.org,2002:")
            if kind in _OF_YAML_1_1 or (kind in ("int", "float") and _CODE.match(node.value)):
                return node.value
        return super().construct_object(node, deep)

    def flatten_mapping(self, node: Any) -> None:
        """Find duplicate keys here: the library's error quotes values, which may be secrets."""
        seen = set()
        # After its first use, a mapping also holds the keys that `<<` brought in.
        for key, _ in () if self.allow_duplicate_keys or node.merge else node.value:
            if str(key.value) in seen:
                problem = f"the key {wording.quoted(key.value)} is given twice"
                raise MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(str(key.value))
        super().flatten_mapping(node)

    def check_mapping_key(self, *_: Any, **__: Any) -> bool:
        return True


def _is_cut_by_comment(node: ScalarNode) -> bool:
    """YAML would silently drop the end of `Ticket #{{ id }}` or `You are the #1 expert`."""
    comment = _HASH_AND_TEXT.match(node.end_mark.buffer, node.end_mark.pointer)
    return bool(comment and not node.style and (" " in node.value or "{{" in comment[0]))


def read_yaml(path: Path, what: str, *, last_key_wins: bool = False) -> Any:
    """The document in `path`. `what` names it in errors, such as "the settings"."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise YamlFileError(f"Can't read {what} in {path}: {error.strerror}.") from None
    if len(data) > MAX_FILE_BYTES:
        raise YamlFileError(f"{path} is larger than 1 MiB, the limit for {what}.")
    return parse_yaml(data, str(path), last_key_wins=last_key_wins)


def parse_yaml(data: bytes, origin: str, *, last_key_wins: bool = False) -> Any:
    """The document in `data`. `origin` says in errors where it came from."""
    reader = YAML(typ="safe", pure=True)
    reader.Constructor, reader.allow_duplicate_keys = _Constructor, last_key_wins
    try:
        # The library refuses JSON's tabs, and splits an escaped emoji in two.
        with suppress(ValueError):
            return json.loads(data, object_pairs_hook=_without_repeats)
        return reader.load(data)
    except MarkedYAMLError as error:
        raise YamlFileError(_describe(error, origin, data)) from None
    except YAMLError:
        raise YamlFileError(f"{origin} is not plain text in UTF-8. Save it as UTF-8.") from None
    except (ValueError, LookupError, TypeError, AssertionError):
        message = f"{origin} is not valid YAML: a number, key, tag or version in it is impossible."
        raise YamlFileError(message) from None
    except RecursionError:
        raise YamlFileError(f"{origin} is nested too deeply.") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(document := dict(pairs)) < len(pairs):
        raise ValueError("left to the YAML reader, which knows the line")
    return document


def _hint(lines: list[str]) -> str:
    """Guess the cause from two lines: the one before the error, and the one with the error."""
    if any(":\xa0" in line or line.lstrip(" ").startswith("\xa0") for line in lines):
        return " Here or just before is a no-break space, as in text copied from a web page."
    if any(line.lstrip().startswith("//") for line in lines):
        return " A comment starts with #, and not with //."
    return f" {_QUOTE_IT}." if re.search(r"\{[{%]", "".join(lines[-1:])) else ""


def _describe(error: MarkedYAMLError, origin: str, data: bytes) -> str:
    """Build the message by hand, since str(error) quotes the line, which may hold a password."""
    problem = error.problem or ""
    if _NAMES_A_VALUE.search(problem):
        problem = "a value that starts with ! or * needs quotes around it"
    if error.problem_mark is None:
        return f"{origin} is not valid YAML: {problem}."
    number = error.problem_mark.line
    lines = data.decode(json.detect_encoding(data), "replace").splitlines()
    hint = _hint(["", *lines, ""][number : number + 2])
    return f"{origin}, line {number + 1} is not valid YAML: {problem}.{hint}"
