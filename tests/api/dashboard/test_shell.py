"""The dashboard's overview, keys, themes and outages, and how its files are served."""

import re
from datetime import UTC, datetime, timedelta

import pytest
from playwright.sync_api import expect

from queue_service.ledger.stats import history
from tests.support.browser import MARKUP
from tests.support.held_engine import HeldEngine, add_replica
from tests.support.relay import Relay
from tests.support.service import eventually
from tests.support.streams import another_api

LIGHT, DARK = "rgb(247, 247, 249)", "rgb(14, 15, 19)"


class BrokenEngine(HeldEngine):
    async def start(self):
        raise RuntimeError(MARKUP)


def test_a_key_is_asked_for_kept_in_the_tab_and_forgotten(visitor):
    visitor.expected_errors += ["401", "403"]
    page = visitor.page
    page.goto(f"{visitor.url}/#/batches")
    for key, outcome in [("wrong", "The API key is unknown"), (visitor.key, "No batches yet")]:
        page.get_by_label("API key").fill(key)
        page.keyboard.press("Enter")
        visitor.sees(outcome)
    page.reload()
    visitor.follow("Overview")
    visitor.sees("The fleet needs an admin key")
    assert page.evaluate("[localStorage.length, document.cookie]") == [0, ""]
    visitor.press("Sign out")
    expect(page.get_by_label("API key")).to_be_focused()
    assert page.evaluate("sessionStorage.length") == 0


def test_the_overview_says_why_a_model_is_blocked(service, new_visitor):
    admin = new_visitor(admin=True)
    add_replica(service, BrokenEngine())
    for _ in range(3):
        admin.client.submit("Hi", model="held")
    eventually(lambda: MARKUP in (service.model("held")["blocked_reason"] or ""))
    page = admin.open("?model=held")
    expect(page.locator(".figure .value").first).to_have_text("3")
    admin.sees(MARKUP)
    page.locator("summary").click()
    expect(page.get_by_role("table", name="Replicas")).to_contain_text("held")
    admin.sees_no_markup()
    page.get_by_label("Model", exact=True).select_option("")
    expect(page.locator(".model")).to_have_count(3)


@pytest.mark.long
def test_a_chart_has_a_range_gaps_and_values_for_pointer_and_keyboard(service, new_visitor):
    first = datetime.now(UTC).replace(second=0, microsecond=0) - timedelta(minutes=50)
    for seconds, queued in [(0, 1200), (10, 700), (600, 40), (610, 30)]:
        figures = {"past": history.HistoryPoint(queued, 0, 1, 0, 0, 0)}
        service.run(history.add(service.database, first + timedelta(seconds=seconds), 5, figures))
    admin = new_visitor(admin=True)
    page = admin.open("?model=past")
    admin.follow("1h")
    backlog = admin.card("Backlog")
    expect(backlog.get_by_role("listitem")).to_have_text(["past"])
    expect(backlog.locator("text")).to_contain_text(["0", "500", "1K", "1.5K"])
    # The service's own samples of the last seconds may make a third.
    assert backlog.locator(".line").get_attribute("d").count("M") in (2, 3)
    backlog.get_by_role("slider").hover(position={"x": 0.5, "y": 20})
    expect(backlog.locator(".tooltip b")).to_have_text("1.2K")
    backlog.get_by_role("slider").focus()
    page.keyboard.press("ArrowRight")
    expect(backlog.get_by_role("slider")).to_have_attribute("aria-valuetext", re.compile("t 700$"))

    crowd = {f"m{n}": history.HistoryPoint(1000 + n, 0, 1, 0, 0, 0) for n in range(7)}
    service.run(history.add(service.database, first, 5, crowd))
    page.get_by_label("Model", exact=True).select_option("")
    expect(backlog.get_by_role("listitem")).to_contain_text(["m2", "m6", "past", "5 more"])


@pytest.mark.parametrize(
    ("system", "own", "other"), [("light", LIGHT, DARK), ("dark", DARK, LIGHT)]
)
@pytest.mark.long
def test_every_page_fits_a_phone_in_the_systems_theme_or_the_other(new_visitor, system, own, other):
    admin = new_visitor(admin=True, color_scheme=system, viewport={"width": 360, "height": 700})
    request = admin.client.submit("x" * 300, custom_id="y" * 300).result(30)
    page = admin.open()
    expect(page.locator("html")).to_have_css("background-color", own)
    pages = {"": "Models", "requests": "1 request", f"requests/{request.id}": "x" * 300}
    for place, text in (pages | {"tenants": "Queued", "usage": "Usage", "try": "Send"}).items():
        page.goto(f"{admin.url}/#/{place}")
        admin.sees(text)
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
    expect(page.locator("h1")).to_be_focused()
    page.get_by_role("button", name="Switch to").click()
    page.reload()
    expect(page.locator("html")).to_have_css("background-color", other)


@pytest.mark.long
def test_an_outage_leaves_the_data_under_a_banner_until_it_ends(service, new_visitor):
    with Relay(service.url) as relay:
        visitor = new_visitor(relay.url)
        visitor.expected_errors.append("net::ERR_")
        visitor.client.submit("Hi", custom_id="before").result(30)
        page = visitor.open("requests")
        visitor.sees("before")
        page.get_by_label("Custom id").fill("half typ")
        relay.cut()
        visitor.refresh()
        expect(page.get_by_role("alert")).to_contain_text("What you see is from")
        visitor.sees("before")
        visitor.client.submit("Hi", custom_id="after").result(30)
        relay.restore()
        visitor.refresh()
        visitor.sees("after")
        expect(page.get_by_role("alert", include_hidden=True)).to_be_empty()
        expect(page.get_by_label("Custom id")).to_be_focused()
        expect(page.get_by_label("Custom id")).to_have_value("half typ")


@pytest.mark.long
def test_a_hidden_tab_makes_no_calls(visitor):
    visitor.page.clock.install()
    page = visitor.open("batches")
    visitor.sees("No batches yet")
    visitor.set_hidden(True)
    visitor.calls.clear()
    page.clock.run_for(60_000)
    # Calls are reported in order, so any of the page's would come before this one.
    page.evaluate("fetch('healthz').then(reply => reply.status)")
    assert visitor.calls == [f"{visitor.url}/healthz"]
    with page.expect_request(re.compile("v1/batches")):
        visitor.set_hidden(False)


@pytest.mark.long
@pytest.mark.timeout(240)
def test_both_pages_work_under_a_prefix_and_without_keys(service, new_visitor):
    with another_api(service, auth="none") as api:
        visitor = new_visitor(f"{api.url}/a/b")
        page = visitor.page
        page.route("**", lambda route: route.continue_(url=route.request.url.replace("/a/b", "")))
        page.goto(f"{visitor.url}/#/try")
        page.get_by_label("Model").select_option("chat")
        page.get_by_label("Prompt").fill("Hi")
        visitor.press("Send")
        visitor.sees("succeeded")

        visitor.follow("API")
        page.get_by_text("/healthz", exact=True).click()
        page.get_by_role("button", name="Try it out").click()
        with page.expect_response(lambda reply: reply.url.endswith("/healthz")) as reply:
            visitor.press("Execute")
        assert reply.value.status == 200
        assert f"{visitor.url}/healthz" in visitor.calls
        page.goto("about:blank")


def test_the_browser_refuses_to_parse_text_as_markup(visitor):
    visitor.expected_errors.append("TrustedHTML")
    page = visitor.open("try")
    attempt = "() => { try { document.body.innerHTML = 'x' } catch (error) { return error.name } }"
    assert page.evaluate(attempt) == "TypeError"


def test_files_are_checked_on_each_load_and_no_others_are_served(service):
    http = service.http_with(None)
    script, style = http.get("/assets/main.js"), http.get("/assets/theme.css")
    assert script.headers["cache-control"] == http.get("/").headers["cache-control"] == "no-cache"
    for known, status in [(script, 304), (style, 200)]:
        again = http.get("/assets/main.js", headers={"If-None-Match": known.headers["etag"]})
        assert again.status_code == status
    for name in ("routes.py", "..%2Froutes.py", "%00", ""):
        assert http.get(f"/assets/{name}").status_code == 404
