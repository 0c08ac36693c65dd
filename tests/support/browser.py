"""A browser tab with a tenant of its own."""

import json

from playwright.sync_api import expect

MARKUP = "<img src=x onerror=alert(1)><b id=planted>&amp;</b>"


class Visitor:
    def __init__(self, context, service, url, key):
        self.url, self.key = url, key
        self.http, self.client = service.http_with(key), service.client_with(key)
        self.calls, self.faults = [], []
        self.expected_errors = []
        """Chromium logs each call that fails, also one that the page then deals with."""
        self.page = context.new_page()
        self.page.set_default_timeout(90_000)  # Swagger UI draws slowly on a busy machine.
        self.page.on("request", self._check_call)
        self.page.on("console", self._check_message)
        self.page.on("pageerror", self.faults.append)

    def open(self, place=""):
        """Open a page, already signed in."""
        self.page.add_init_script(
            f"sessionStorage.setItem('queue-service.key', {json.dumps(self.key)})"
        )
        self.page.goto(f"{self.url}/#/{place}")
        return self.page

    def card(self, title):
        return self.page.get_by_role("region", name=title, exact=True)

    def press(self, name):
        self.page.get_by_role("button", name=name, exact=True).click()

    def follow(self, name):
        self.page.get_by_role("link", name=name, exact=True).click()

    def sees(self, text):
        expect(self.page.get_by_role("main")).to_contain_text(text)

    def sees_state(self, state):
        expect(self.page.locator("h1 .badge")).to_have_text(state)

    def sees_no_markup(self):
        assert self.page.locator("main img, #planted").count() == 0

    def set_hidden(self, is_hidden):
        """A headless tab is never hidden by itself."""
        self.page.evaluate(
            """value => {
                Object.defineProperty(document, "hidden", {value, configurable: true});
                document.dispatchEvent(new Event("visibilitychange"));
            }""",
            is_hidden,
        )

    def refresh(self):
        """As a tab does when it comes back, without the wait for its next turn."""
        self.set_hidden(False)

    def _check_call(self, request):
        self.calls.append(request.url)
        if not request.url.startswith((f"{self.url}/", "blob:")) or self.key in request.url:
            self.faults.append(request.url)

    def _check_message(self, message):
        is_expected = any(text in message.text for text in self.expected_errors)
        if message.type == "error" and not is_expected:
            self.faults.append(message.text)
