"""Prefix scheduling, on the simulated fleet of `benchmarks.simulation`."""

from dataclasses import replace

import pytest

from benchmarks.simulation.fleet import Fleet, InOrderReplica
from benchmarks.simulation.workloads import Request, documents_by_questions, least_tokens
from queue_service.scheduling.flow import Flow
from queue_service.scheduling.prefix_order import (
    HORIZON_SECONDS,
    OVERTAKEN_SECONDS,
    Candidate,
    PrefixOrder,
)
from queue_service.scheduling.prefixes import path_of, size_of

FLOW = Flow(id=1, tenant="a", priority=0, weight=1, head=0, oldest=0, by_prefix=True)


def path(text, scope="a"):
    return path_of({"messages": [{"role": "user", "content": text}]}, scope)


def test_paths_agree_as_far_as_prompts_do_and_never_across_tenants():
    first = [{"role": "user", "content": "x" * 9000}]
    later = [*first, {"role": "assistant", "content": "y" * 9000}]
    assert path_of({"messages": later}, "a").startswith(path_of({"messages": first}, "a"))
    assert 0.8 * 9000 < size_of(path("x" * 9000)) < 9100
    assert path("x" * 9000, "b")[:8] != path("x" * 9000)[:8] != path("y" + "x" * 9000)[:8]
    assert path("x" * 1000) == b""


@pytest.mark.parametrize("seed", [0, None], ids=["shuffled", "sorted"])
def test_each_document_is_computed_about_once_in_the_whole_fleet(seed):
    requests = documents_by_questions(200, 6, seed)
    least = least_tokens(requests)
    assert Fleet(cache_tokens=100_000).run(requests).computed < 1.1 * least
    assert Fleet(InOrderReplica, cache_tokens=100_000).run(requests).computed > 2 * least


def test_one_hot_prefix_spreads_over_every_replica():
    ended = Fleet().run(documents_by_questions(1, 2000, None)).ended_by_replica
    assert min(ended) > 300


def test_a_later_turn_goes_to_the_replica_that_has_its_conversation():
    def turn(number, chat):
        blocks = [100 * chat + block for block in range(10 * number)]
        return Request(10 * number + chat / 100, 512 * len(blocks), 20, blocks)

    requests = [turn(number, chat) for number in range(1, 5) for chat in range(8)]
    outcome = Fleet().run(requests)
    assert outcome.computed == least_tokens(requests)
    assert min(outcome.ended_by_replica) > 0


def order_with(*rows):
    """An order whose replica has started the document `warm`."""
    order = PrefixOrder()
    order.start(FLOW.id, 0, path("warm" * 9000), now=0)
    order.query(FLOW, 1, now=0)
    found = [Candidate(n, 1, True, n, path(t * 9000), at) for n, (t, at) in enumerate(rows, 1)]
    order.set_window(FLOW.id, found, now=0)
    return order


def take(order, now, flow=FLOW):
    [row] = order.choose(flow, 1, prefill=1, load=0, now=now)
    order.start(flow.id, row.seq, row.path, now)
    return row.seq


def test_the_first_request_is_overtaken_only_for_a_limited_time():
    order = order_with(("cold", 0), *[("warm", 0)] * 3)
    times = (5, 4 + OVERTAKEN_SECONDS, 5 + OVERTAKEN_SECONDS)
    assert [take(order, now) for now in times] == [2, 3, 1]


def test_a_much_later_request_does_not_overtake_nor_one_that_is_due_much_later():
    assert take(order_with(("cold", 0), ("warm", HORIZON_SECONDS + 1)), now=0) == 1
    assert take(order_with(("cold", 0), ("warm", 5)), now=0, flow=replace(FLOW, due=20)) == 1


def test_another_replicas_group_is_left_to_it_but_only_briefly():
    order = order_with(("else", 0))
    order.start_elsewhere("peer", FLOW.id, 99, path("else" * 9000))
    assert order.choose(FLOW, 1, prefill=1, load=0, now=0) == []
    assert 0 < order.ready_at(FLOW.id) <= 0.5
    assert take(order, now=order.ready_at(FLOW.id)) == 1
