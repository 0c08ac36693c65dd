import io
import itertools
import json
import random

from hypothesis import given, settings
from hypothesis import strategies as st

from queue_service.consumers.batches import spool
from queue_service.consumers.batches.checking import LineValidator


def chat(system, user):
    messages = [{"role": "system", "content": system}, {"role": "user", "content": user}]
    return {"messages": messages}


def filled(documents, by_prefix=True):
    file = io.BufferedReader(io.BytesIO("\n".join(map(json.dumps, documents)).encode()))
    made = spool.Spool()
    return made, made.fill(file, LineValidator("any", None), None, by_prefix=by_prefix)


def order(documents, by_prefix=True):
    made, faults = filled(documents, by_prefix)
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
    assert len(runs(kinds[i] for i in ranked)) == len(set(kinds))
    assert len(runs(kinds[i][0] for i in ranked)) == len({outer for outer, _ in kinds})


def test_lines_that_share_nothing_or_all_the_same_keep_the_files_order():
    texts = [random.Random(n).randbytes(900).hex() for n in range(50)]
    assert order([{"prompt": text} for text in texts]) == list(range(50))
    assert order([chat("Be brief. " * 100, text) for text in texts]) == list(range(50))


def test_the_files_order_can_be_asked_for():
    documents = [chat(f"Rules {n % 2}. " * 100, "Hi") for n in range(6)]
    assert order(documents, by_prefix=False) == list(range(6)) != order(documents)


def test_a_file_has_a_limit_of_lines(monkeypatch):
    monkeypatch.setattr(spool, "MAX_BATCH_LINES", 3)
    assert filled([{"prompt": "Hi"}] * 3)[1] == []
    [fault] = filled([{"prompt": "Hi"}] * 5)[1]
    assert (fault.line, fault.code) == (4, "too_many_tasks")
