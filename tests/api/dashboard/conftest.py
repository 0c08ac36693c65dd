"""Chromium on the real service. Every test also fails on a console error or an outside call."""

import contextlib
import secrets

import pytest
from playwright.sync_api import expect

from benchmarks.chromium import chromium
from queue_service.settings import parse_settings
from tests.support.browser import Visitor
from tests.support.service import Service, simulated

# It only keeps a failing test from hanging.
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def service(new_document):
    """`held` is for a test's own engine, and nothing serves `unserved`."""
    models = [simulated("held"), simulated(), simulated("unserved")]
    prices = {"chat": {"input": 1e6, "output": 2e6}}
    document = new_document(auth="keys", models=models, default_model="chat", prices=prices)
    document["tenants"] = {"thrifty": {"budget": {"tokens": 1_000_000}}}
    with contextlib.closing(Service(parse_settings(document), without=["delivery"])) as shared:
        shared.stop("held")
        shared.stop("unserved")
        yield shared


@pytest.fixture(scope="module")
def browser(service):
    """Depends on the service, whose setup runs an event loop and so must precede Playwright's."""
    with chromium() as started:
        yield started


@pytest.fixture
def new_visitor(browser, service):
    visitors = []

    def arrive(url=service.url, admin=False, **options):
        key = service.new_key(f"t{secrets.token_hex(4)}", admin=admin)
        visitors.append(Visitor(browser.new_context(**options), service, url, key))
        return visitors[-1]

    yield arrive
    for visitor in visitors:
        visitor.page.context.close()
    assert [fault for visitor in visitors for fault in visitor.faults] == []


@pytest.fixture
def visitor(new_visitor):
    return new_visitor()
