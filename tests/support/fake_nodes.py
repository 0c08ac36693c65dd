"""Fake actors, nodes and pools, for testing the fleet's decisions without Ray."""

import itertools

from queue_service.consumers import specs
from queue_service.consumers.fleet.nodes import Node
from queue_service.consumers.fleet.state import ActorInfo
from queue_service.settings import parse_settings
from tests.support.service import simulated

_numbers = itertools.count()


def pool(name="chat", **changes):
    return specs.pools(parse_settings({"models": [simulated(name) | changes]}))[0]


def member(of, state="ready", **facts):
    name = specs.replica_name(of, next(_numbers))
    known = {"model": of.model.name, "version": of.version, "pool": of}
    return ActorInfo(name=name, created_at=0, state=state, **known, **facts)


def gpus(name, count, free=0, kind="L4", **labels):
    rest = {f"accelerator_type:{kind}": 1}
    return Node(name, {"GPU": count} | rest, {"GPU": free} | rest, labels)
