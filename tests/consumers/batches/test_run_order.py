import io
import itertools
import json
import random

from hypothesis import given, settings
from hypothesis import strategies as st

from queue_service.consumers.batches import run_order, spool
from queue_service.consumers.batches.checking import LineValidator
from tests.support.ledger import SETTINGS


def chat(system, user):
    messages = [{"role": "system", "content": system}, {"role": "user", "content": user}]
    return {"messages": messages}


def filled(documents, reorder=True):
    file = io.BufferedReader(io.BytesIO("\n".join(map(json.dumps, documents)).encode()))
    made = spool.Spool()
    return made, made.fill(file, LineValidator("any", SETTINGS, "default"), None, reorder=reorder)


def order(documents, reorder=True):
    made, faults = filled(documents, reorder)
    assert faults == []
    made.rank()
    return [line - 1 for group in iter(lambda: made.take(7), []) for line, _ in group]


def runs(labels):
    return [label for label, _ in itertools.groupby(labels)]


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 3)), min_size=1, max_size=60))
def test_lines_run_together_at_every_depth_of_a_shared_prefix(kinds):
    documents = [
        chat(f"Rules {outer}. " * 100 + f"Document {inner}. " * 200, f"Question {number}")
        for number, (outer, inner) in enumerate(kinds)
    ]
    ranked = order(documents)
    assert sorted(ranked) == list(range(len(kinds)))
    outers = [outer for outer, _ in kinds]
    assert ranked == sorted(
        ranked, key=lambda i: (outers.index(outers[i]), kinds.index(kinds[i]), i)
    )


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 3), st.integers(1, 9)), min_size=1))
def test_a_small_batch_starts_with_its_longest_answer_and_splits_no_group(kinds):
    documents = [
        chat(f"Rules {outer}. " * 100 + f"Document {inner}. " * 200, "Hi") | {"max_tokens": limit}
        for outer, inner, limit in kinds
    ]
    ranked = [kinds[i] for i in order(documents)]
    assert sorted(ranked) == sorted(kinds)
    assert ranked[0][2] == max(limit for *_, limit in kinds)
    for depth in (1, 2):
        assert len(runs(kind[:depth] for kind in ranked)) == len({kind[:depth] for kind in kinds})


def test_a_long_answer_moves_forward_only_as_far_as_it_must(monkeypatch):
    monkeypatch.setattr(run_order, "SLOTS", 4)
    limits = [50 if n in (10, 99) else 10 for n in range(100)]
    ranked = order([{"prompt": "Hi", "max_tokens": limit} for limit in limits])
    # The short answers after it keep the other three slots busy for its 50 tokens.
    assert ranked == [*range(85), 99, *range(85, 99)]


def test_lines_that_share_nothing_or_all_the_same_keep_the_files_order():
    texts = [random.Random(n).randbytes(900).hex() for n in range(50)]
    assert order([{"prompt": text} for text in texts]) == list(range(50))
    assert order([chat("Be brief. " * 100, text) for text in texts]) == list(range(50))


def test_the_files_order_can_be_asked_for():
    documents = [chat(f"Rules {n % 2}. " * 100, "Hi") | {"max_tokens": n} for n in range(6)]
    assert order(documents, reorder=False) == list(range(6)) != order(documents)


def test_a_file_has_a_limit_of_lines(monkeypatch):
    monkeypatch.setattr(spool, "MAX_BATCH_LINES", 3)
    assert filled([{"prompt": "Hi"}] * 3)[1] == []
    [fault] = filled([{"prompt": "Hi"}] * 5)[1]
    assert (fault.line, fault.code) == (4, "too_many_tasks")
