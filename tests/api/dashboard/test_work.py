"""Requests and batches in the dashboard."""

import json
import re

import pytest
from playwright.sync_api import expect

from queue_service.engines.protocol import BadRequestError, Delta, Restart
from queue_service.engines.simulated.model import expected_text
from tests.support.batching import CHAT, as_file, line
from tests.support.browser import MARKUP
from tests.support.held_engine import HeldEngine, add_replica
from tests.support.service import eventually
from tests.support.streams import another_api

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def engine(service):
    return add_replica(service, HeldEngine())


def start_batch(visitor, content, **fields):
    upload = visitor.http.post("/v1/files", data={"purpose": "batch"}, files={"file": content})
    order = {"input_file_id": upload.json()["id"], "endpoint": CHAT} | fields
    return visitor.http.post("/v1/batches", json=order).raise_for_status().json()["id"]


def saved(visitor, button):
    with visitor.page.expect_download() as download:
        visitor.press(button)
    lines = download.value.path().read_text().splitlines()
    return [json.loads(each)["custom_id"] for each in lines]


def test_each_criterion_narrows_a_search_and_its_link_survives_a_reload(visitor):
    submit = visitor.client.submit
    wanted = submit("a", custom_id=MARKUP, metadata={"job": "x, y&z", "n": 7})
    for handle in (wanted, submit("b", custom_id="other", metadata={"n": 7})):
        handle.result(30)
    submit("c", model="unserved", custom_id="waiting")
    page = visitor.open("requests")
    labels = page.locator("tbody td:nth-child(4)")
    expect(labels).to_have_text(["waiting", "other", MARKUP])
    visitor.sees_no_markup()

    for name, value, found in [("Status", "queued", 1), ("Model", "chat", 2)]:
        page.get_by_role("combobox", name=name).select_option(value)
        expect(labels).to_have_count(found)
        visitor.follow("Clear the search")
        expect(labels).to_have_count(3)
    for name, value in [("Custom id", MARKUP), ("Metadata", "job=x, y&z, n=7")]:
        page.get_by_label(name).fill(value)
        page.keyboard.press("Enter")
        expect(labels).to_have_text([MARKUP])
        expect(page.get_by_label(name)).to_be_focused()
        page.reload()
        expect(labels).to_have_text([MARKUP])
        expect(page.get_by_label(name)).to_have_value(value)
        page.go_back()
        expect(page.get_by_label(name)).to_have_value("")

    page.get_by_label("Metadata").fill("no sign")
    visitor.press("Search")
    expect(page.get_by_role("status")).to_contain_text("key=value")
    page.get_by_label("Id", exact=True).fill(wanted.id)
    visitor.press("Search")
    visitor.sees_state("succeeded")


def test_a_list_has_pages_and_holds_still_under_the_focus(visitor):
    page = visitor.open("requests")
    visitor.sees("No requests yet")
    list(visitor.client.map(["Hi"] * 27, max_tokens=2))
    visitor.refresh()
    links = page.locator("tbody a")
    expect(links).to_have_count(25)
    links.last.focus()
    before = links.all_inner_texts()
    visitor.client.submit("Late").result(30)
    visitor.refresh()
    visitor.sees("held still")
    assert links.all_inner_texts() == before
    expect(links.last).to_be_focused()
    visitor.follow("Older")
    expect(links).to_have_count(2)
    assert set(links.all_inner_texts()).isdisjoint(before)


def test_text_comes_live_keeps_its_selection_and_starts_over_on_a_reset(visitor, engine):
    handle = visitor.client.submit(MARKUP, model="held", metadata={MARKUP: MARKUP})
    page = visitor.open(f"requests/{handle.id}")
    text = visitor.card("Answer").locator(".text")
    engine.say(MARKUP, Delta("one\u2028😀", None))
    expect(text).to_have_text("one\u2028😀")
    text.evaluate("e => getSelection().setBaseAndExtent(e.firstChild, 0, e.firstChild, 3)")
    visitor.set_hidden(True)
    engine.say(MARKUP, Delta(" two", None))
    visitor.set_hidden(False)
    expect(text).to_have_text("one\u2028😀 two")
    assert page.evaluate("String(getSelection())") == "one"

    engine.say(MARKUP, Restart(), Delta(MARKUP, None))
    expect(text).to_have_text(MARKUP)
    visitor.sees("started over")
    usage = {"prompt_tokens": 1234, "completion_tokens": 56}
    engine.end(MARKUP, {"choices": [{"message": {"content": MARKUP}}], "usage": usage})
    visitor.sees_state("succeeded")
    expect(visitor.card("Prompt").locator(".text")).to_have_text(MARKUP)
    expect(visitor.card("Details")).to_contain_text("Tokens in1,234Tokens out56")
    expect(visitor.card("Timeline").locator("time")).to_have_count(3)
    visitor.sees_no_markup()
    visitor.follow(f"{MARKUP}={MARKUP}")
    visitor.sees("1 request,")


def test_a_failure_shows_its_error_and_can_be_retried_and_cancelled(visitor, engine):
    handle = visitor.client.submit("doomed", model="held")
    engine.end("doomed", BadRequestError("invalid_request", MARKUP))
    page = visitor.open(f"requests/{handle.id}")
    visitor.sees(f"invalid_request {MARKUP}")
    visitor.sees_no_markup()
    visitor.press("Retry")
    visitor.sees_state("running")
    visitor.press("Cancel")
    visitor.sees_state("cancelled")
    retry = visitor.client.get(page.url.rpartition("/")[2]).status()
    assert (retry.status, retry.retry_of) == ("cancelled", handle.id)


def test_a_link_to_nothing_says_so(visitor):
    visitor.expected_errors.append("404")
    page = visitor.open("requests/..%2Fmodels")
    visitor.sees("Can't show this")
    page.goto(f"{visitor.url}/#/batches/%E0<b>")
    visitor.sees("There is no batch")
    page.goto(f"{visitor.url}/#/constructor")
    visitor.sees("There is no such page")


def test_a_prompt_is_tried_and_then_counted_in_the_usage(visitor):
    page = visitor.open("usage")
    visitor.sees("No usage in this range")
    visitor.follow("Try it")
    page.get_by_label("Model").select_option("chat")
    page.get_by_label("Max tokens").fill("5")
    page.get_by_label("Prompt").fill("Why?")
    page.keyboard.press("Control+Enter")
    answer = expected_text({"prompt": "Why?", "max_tokens": 5})
    expect(visitor.card("Answer").locator(".text")).to_have_text(answer)
    visitor.sees("5 tokens in")
    eventually(lambda: visitor.http.get("/v1/usage").json()["data"])
    visitor.follow("Usage")
    cells = [re.compile("t"), "chat", "1", "0", "1", "0", "5", "11.00"]
    expect(page.locator("tbody td")).to_have_text(cells)
    visitor.follow("7d")
    expect(page.get_by_role("slider")).to_have_attribute("aria-valuetext", re.compile("UTC: chat"))


def test_a_batch_shows_its_progress_and_is_cancelled_saved_and_retried(visitor):
    page = visitor.open("batches")
    visitor.sees("No batches yet")
    lines = [line("a"), line("b"), line("c"), line("stuck", model="unserved")]
    batch = start_batch(visitor, as_file(lines), metadata={"note": MARKUP})
    visitor.client.submit("Not of the batch")
    expect(page.get_by_role("progressbar")).to_have_attribute("aria-valuenow", "75")
    page.get_by_title(batch).click()
    visitor.sees("lines a second")
    visitor.sees(MARKUP)
    visitor.sees_no_markup()
    expect(visitor.card("Requests").locator("tbody tr")).to_have_count(4)
    assert saved(visitor, "Results so far") == ["a", "b", "c"]

    page.once("dialog", lambda dialog: dialog.accept())
    visitor.press("Cancel")
    visitor.sees_state("cancelled")
    assert (saved(visitor, "Output"), saved(visitor, "Errors")) == (["a", "b", "c"], ["stuck"])
    visitor.press("Retry failed lines")
    visitor.sees("Retry of")
    retry = page.url.rpartition("/")[2]
    assert visitor.http.get(f"/v1/batches/{retry}").json()["retry_of"] == batch


def test_without_keys_a_file_is_saved_by_a_plain_link(service, new_visitor):
    with another_api(service, auth="none") as api:
        visitor = new_visitor(api.url)
        visitor.http = api.http
        visitor.page.goto(f"{api.url}/#/batches/{start_batch(visitor, as_file([line('a')]))}")
        assert saved(visitor, "Output") == ["a"]


def test_an_invalid_file_shows_its_errors(visitor):
    batch = start_batch(visitor, as_file([line(MARKUP), line(MARKUP)]))
    visitor.open(f"batches/{batch}")
    expect(visitor.card("Faults in the file")).to_contain_text("duplicate_custom_id")
    visitor.sees_no_markup()


def test_an_envelope_is_given_once_the_ledger_has_it(service, visitor):
    service.stop("intake")
    handle = visitor.client.submit("Hi", custom_id="a", max_tokens=3)
    route = f"/v1/requests/{handle.id}/envelope"
    early = visitor.http.get(route)
    visitor.open(f"requests/{handle.id}")
    visitor.sees_state("pending")
    service.start("intake")
    expect(visitor.card("Prompt").locator(".text")).to_have_text("Hi")
    assert (early.status_code, early.json()["error"]["code"]) == (409, "request_pending")
    envelope = visitor.http.get(route).json()
    assert (envelope["custom_id"], envelope["body"]["max_tokens"]) == ("a", 3)
    assert service.http.get(route).status_code == 404


def test_a_ranking_shows_its_texts_and_its_scores(visitor):
    body = {"query": "red cat", "documents": [MARKUP, "A red cat", *["Tax"] * 50]}
    status = visitor.client.submit(url="/v1/rerank", body=body).result(30)
    page = visitor.open(f"requests/{status.id}")
    expect(page.locator(".message .text").nth(1)).to_have_text(MARKUP)
    expect(page.locator(".message .role").nth(2)).to_have_text("document 1")
    best = page.get_by_role("table", name="Scores").locator("tbody tr").first.locator("td")
    expect(best).to_have_text(["1", f"{status.response['results'][0]['relevance_score']:.4f}"])
    expect(page.get_by_text("2 more are not shown.")).to_be_visible()
    visitor.sees_no_markup()
