"""Make up a string or a number within the bounds and the format of a JSON schema."""

import base64
import math
import uuid
from datetime import date, timedelta
from fractions import Fraction
from random import Random

from queue_service.engines.simulated import patterns
from queue_service.engines.simulated.budget import BudgetedRandom, NoMatchError
from queue_service.engines.simulated.vocabulary import WORDS
from queue_service.protocol.body_fields import Object

_USUAL_RANGE = 100

# JSON Schema's formats, and those that pydantic adds.
_FORMATS = {
    "date": "{day}",
    "time": "{time}",
    "date-time": "{day}T{time}",
    "duration": "PT{number}S",
    "name-email": "{word} <{word}@example.com>",
    "json-pointer": "/{word}",
    "relative-json-pointer": "0/{word}",
    "json-string": "{number}",
    **dict.fromkeys(("base64", "base64url", "byte"), "{base64}"),
    **dict.fromkeys(("email", "idn-email"), "{word}@example.com"),
    **dict.fromkeys(("hostname", "idn-hostname"), "{word}.example.com"),
    **dict.fromkeys(("ipv4", "ipv4interface", "ipv4network"), "192.0.2.{number}"),
    **dict.fromkeys(("ipvanyaddress", "ipvanyinterface", "ipvanynetwork"), "192.0.2.{number}"),
    **dict.fromkeys(("ipv6", "ipv6interface", "ipv6network"), "2001:db8::{number}"),
    **dict.fromkeys(
        ("uri", "url", "iri", "uri-reference", "iri-reference", "uri-template"),
        "https://example.com/{word}",
    ),
}
_UUID_VERSIONS = {"uuid": 4, "uuid1": 1, "uuid3": 3, "uuid4": 4, "uuid5": 5}


def word(random: Random) -> str:
    return random.choice(WORDS).strip()


def string(schema: Object, random: BudgetedRandom) -> str:
    least, most = int(schema.get("minLength", 0)), schema.get("maxLength", math.inf)
    if least > most:
        raise NoMatchError
    random.spend(least / 4)
    formatted = _formatted(schema.get("format", ""), random)
    # With both a format and a pattern, either may be the stricter one.
    if formatted and ("pattern" not in schema or random.random() < 0.5):
        return formatted
    if "pattern" in schema:
        return _matching(schema["pattern"], least, most, random)
    count = max(random.randint(1, 3), least // 4 + 1)
    text = " ".join(word(random) for _ in range(count))
    text = text[: int(min(most, len(text)))]
    return text[:-1] + "a" if text.endswith(" ") else text


def number(schema: Object, random: Random, *, is_integer: bool) -> int | float:
    if "multipleOf" in schema:
        step = _exact(schema["multipleOf"])
        steps = [Fraction(step.numerator) if is_integer else step]
    else:
        steps = [Fraction(1)] if is_integer else [Fraction(1, 10**n) for n in range(2, 20)]
    for step in steps:
        first, last = _first_multiple(schema, "minimum", step), None
        if (negated := _first_multiple(schema, "maximum", -step)) is not None:
            last = -negated
        span = math.ceil(_USUAL_RANGE / step)
        if first is None:
            first = 0 if last is None or last > 0 else last - span
        if last is None or first <= last:
            # Small values, where the bounds are only those of a machine's integers.
            first = 0 if first < -span and (last is None or last > span) else first
            value = step * random.randint(first, first + span if last is None else last)
            return int(value) if step.denominator == 1 else float(value)
    raise NoMatchError


def _first_multiple(schema: Object, bound: str, step: Fraction) -> int | None:
    """The lowest count of steps that a bound allows. For a maximum, the step is negative."""
    exclusive = schema.get(f"exclusive{bound.title()}")
    # In draft 4, it is a flag on the other keyword.
    limit = schema.get(bound) if exclusive is True else None if exclusive is False else exclusive
    counts = [] if limit is None else [math.floor(_exact(limit) / step) + 1]
    if bound in schema:
        counts.append(math.ceil(_exact(schema[bound]) / step))
    return max(counts, default=None)


def _exact(value: float) -> Fraction:
    return Fraction(str(value))


def _formatted(name: str, random: Random) -> str | None:
    if version := _UUID_VERSIONS.get(name):
        return str(uuid.UUID(int=random.getrandbits(128), version=version))
    if name not in _FORMATS:
        return None
    return _FORMATS[name].format(
        word=word(random),
        number=random.randint(1, 254),
        day=date(2020, 1, 1) + timedelta(random.randrange(1500)),
        time=f"{random.randrange(24):02}:{random.randrange(60):02}:00Z",
        base64=base64.b64encode(word(random).encode()).decode(),
    )


def _matching(pattern: str, least: int, most: float, random: BudgetedRandom) -> str:
    """If the first text has a wrong length, bisect on the number of repetitions."""
    low, high, extra = 0, 2 * least, None
    while low <= high:
        text = patterns.text_for(pattern, random, extra)
        if not pattern.endswith("$"):
            text = text.ljust(least, "a")
        if least <= len(text) <= most:
            return text
        if extra is not None:
            low, high = (extra + 1, high) if len(text) < least else (low, extra - 1)
        extra = (low + high) // 2
    raise NoMatchError
