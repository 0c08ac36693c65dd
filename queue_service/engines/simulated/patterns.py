"""Make up a text for a regular expression.

Anchors, lookarounds and backreferences are skipped, so the caller checks the text.
"""

import functools
import re
import string
from typing import NamedTuple

import jsonschema_rs

from queue_service.engines.simulated.budget import BudgetedRandom, NoMatchError

_TOKEN = re.compile(
    r"""
      (?P<skipped> [$^] | \\[AbBzZ1-9] | \(\?[a-zA-Z-]+\) )
    | (?P<lookaround> \(\?<?[=!] )
    | (?P<group> \( (?: \?P?<\w+> | \?[a-zA-Z-]*[:>] )? )
    | (?P<repeat> [*+?] | \{\d{1,9}(?:,\d{0,9})?\} ) [?+]?
    | (?P<set> \[ \^? \]? (?: \[:\w+:\] | \\. | [^\]\\] )*+ \]
        | \\[pPxu]\{[^}]*+\} | \\x\w\w | \\u\w{4} | \\p\w | \\[a-zA-Z] | \. )
    | \\? (?P<literal> . )
    """,
    re.VERBOSE | re.DOTALL,
)
_CODE_POINT = re.compile(r"\\[xu]\{?([0-9a-fA-F]{2,5})")
_SHORT_REPEATS = {"*": "0,", "+": "1,", "?": "0,1"}
_SCRIPTS = "\t\n\réλяאعक한あア中😀"


class _Part(NamedTuple):
    """A group's alternatives or a set's characters, and how often one of them is written."""

    options: "list[list[_Part]] | str"
    least: int = 1
    most: int | None = 1


def text_for(pattern: str, random: BudgetedRandom, extra: int | None = None) -> str:
    """`extra` is how far each repetition exceeds its minimum, if it may. By default, a little."""
    written: list[str] = []
    pending = [_Part(_parse(pattern))]
    while pending:
        options, least, most = pending.pop()
        count = least + (random.randint(0, 4) if extra is None else extra)
        count = count if most is None else min(count, most)
        random.spend(1 + count / 16)
        if count and not options:
            raise NoMatchError
        if count and isinstance(options, str):
            written += random.choices(options, k=count)
        elif isinstance(options, list):
            for _ in range(count):
                pending += reversed(parts := random.choice(options))
                random.spend(len(parts) / 16)
    return "".join(written)


@functools.lru_cache(maxsize=128)
def _parse(pattern: str) -> list[list[_Part]]:
    groups: list[list[list[_Part]]] = [[[]]]
    for token in _TOKEN.finditer(pattern):
        parts = groups[-1][-1]
        if token["group"] or token["lookaround"]:
            groups.append([[]])
            if token["group"]:
                parts.append(_Part(groups[-1]))
        elif token[0] == ")" and len(groups) > 1:
            groups.pop()
        elif token[0] == "|":
            groups[-1].append([])
        elif (repeat := token["repeat"]) and parts:
            least, comma, most = _SHORT_REPEATS.get(repeat, repeat[1:-1]).partition(",")
            limit = None if comma and not most else int(most or least)
            parts[-1] = _Part(parts[-1].options, int(least), limit)
        elif token["set"]:
            parts.append(_Part(_members(token["set"])))
        elif token["literal"]:
            parts.append(_Part(token["literal"]))
    return groups[0]


@functools.lru_cache(maxsize=128)
def _members(characters: str) -> str:
    """Some characters of a set such as `[a-f]` or `\\d`. Letters and digits are preferred."""
    try:
        contains = jsonschema_rs.validator_for({"pattern": f"^{characters}$"}).is_valid
    except ValueError:
        return "".join(filter(str.isalnum, characters.replace("\\d", "0").replace("\\w", "w")))
    codes = (int(code, 16) for code in _CODE_POINT.findall(characters))
    named = "".join(chr(code) for code in codes if not 0xD800 <= code < 0xE000)
    tiers = (string.ascii_letters + string.digits, " " + string.punctuation)
    for candidates in (*tiers, _SCRIPTS + named + characters):
        if found := "".join(filter(contains, candidates)):
            return found
    return ""
