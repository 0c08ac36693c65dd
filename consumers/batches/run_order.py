"""The order in which a batch's lines run.

Lines that share a prefix form a *group*, and groups nest. Each group runs together, at the turn of
its first line. Lines that share nothing thus keep the file's order. Near the batch's end, long
answers move forward and take their groups along, so that it doesn't end on a half-empty engine.

Lines are numbered from 0 here. A file can have ten million, so everything is kept in arrays of four
bytes an entry, and takes linear time once the paths are sorted.
"""

import heapq
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

from queue_service.protocol.footprints import output_limit
from queue_service.scheduling import prefixes

SLOTS = 1024
"""A long answer starts in time for engines that run this many requests at once."""

_LENGTHS = prefixes.lengths_from(256)
"""Sorting a file is cheap, so it pays for shorter prefixes than scheduling does."""
_MOST_TOKENS = 1 << 20
_UNSTATED_TOKENS = 1024
_UNPLACED = -1


def path_of(body: dict[str, Any]) -> bytes:
    return prefixes.path_of(body, body.get("model") or "", _LENGTHS)


def limit_of(body: dict[str, Any]) -> int:
    """Return the most tokens that the answer may have, or 0 if the body doesn't say."""
    return min(max(output_limit(body), 0), _MOST_TOKENS)


class Groups:
    """The tree of groups. Group 0 is the whole batch."""

    def __init__(self, count: int, by_path: Iterable[tuple[bytes, int]]) -> None:
        """`by_path` has the path and number of each line that has a path, in order of path."""
        self._group_of = array("i", [0]) * count
        self._parents, self._sizes = array("i", [0]), array("i", [count])
        # The groups that the line is in: how many keys each shares, and where it starts.
        nested = [(0, 0, 0)]
        pairs = chain(by_path, [(b"", 0)])
        path, line = next(pairs)
        for at, (next_path, next_line) in enumerate(pairs):
            shared = _shared_keys(path, next_path)
            if shared > nested[-1][0]:
                nested.append((shared, at, self._add()))
            self._group_of[line] = nested[-1][2]
            while shared < nested[-1][0]:
                _, start, group = nested.pop()
                if shared > nested[-1][0]:
                    nested.append((shared, start, self._add()))
                self._parents[group], self._sizes[group] = nested[-1][2], at + 1 - start
            path, line = next_path, next_line

    def arrange(self, lines: Iterable[int]) -> "array[int]":
        """Return all lines in the given order, except that each group joins its first line."""
        order = array("i", [0]) * len(self._group_of)
        free = array("i", [_UNPLACED]) * len(self._sizes)  # Each group's next free turn.
        free[0] = 0

        def take_turns(group: int, count: int) -> int:
            if (turn := free[group]) == _UNPLACED:
                turn = take_turns(self._parents[group], self._sizes[group])
            free[group] = turn + count
            return turn

        for line in lines:
            order[take_turns(self._group_of[line], 1)] = line
        return order

    def _add(self) -> int:
        self._parents.append(0)
        self._sizes.append(0)
        return len(self._sizes) - 1


def long_answers_early(order: Sequence[int], limits: Sequence[int]) -> Iterator[int]:
    """Yield `order`, with each line early enough to end when the whole batch does.

    Time is counted in the tokens that remain to be generated. While an answer gains one token,
    `SLOTS` of them go by. So only a few thousand lines ever move, however many there are.
    """
    unstated = max(max(limits), _UNSTATED_TOKENS)
    total = sum(limit or unstated for limit in limits)

    def timed() -> Iterator[tuple[int, int, int]]:
        left = total
        for line in order:
            limit = limits[line] or unstated
            yield left, limit * SLOTS, line
            left -= limit

    late = [(needed, line) for left, needed, line in timed() if needed > left]
    late.sort(key=lambda pair: -pair[0])
    in_time = ((left, line) for left, needed, line in timed() if needed <= left)
    return (line for _, line in heapq.merge(in_time, late, key=lambda pair: -pair[0]))


def _shared_keys(one: bytes, other: bytes) -> int:
    length = min(len(one), len(other))
    difference = int.from_bytes(one[:length]) ^ int.from_bytes(other[:length])
    return (8 * length - difference.bit_length()) // (8 * prefixes.KEY_BYTES)
