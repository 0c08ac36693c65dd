"""examples/web_app as its README runs it, with this test in the browser's place."""

import os
import subprocess
import sys

import httpx
import yaml

from tests.support import ROOT
from tests.support.service import eventually
from tests.support.streams import read_all, text_of

EXAMPLE = ROOT / "examples" / "web_app"


def test_the_page_gets_live_text_and_the_backend_only_a_genuine_webhook(new_service):
    settings = yaml.safe_load((EXAMPLE / "settings.yaml").read_text())
    service = new_service(auth="keys", **settings)
    command = [sys.executable, EXAMPLE / "app.py", "--port", "0"]
    environment = os.environ | {"QS_URL": service.url, "QS_API_KEY": service.key}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as app:
        try:
            url = app.stdout.readline().split()[-1]
            with httpx.Client(base_url=url, timeout=30, trust_env=False) as browser:
                visit(browser, service)
        finally:
            app.terminate()


def visit(browser, service):
    assert "new EventSource" in browser.get("/").text
    asked = browser.post("/ask", json={"prompt": "Why is the sky blue?"}).json()
    text = text_of(read_all(browser, asked["events_url"]))
    assert text == service.client.get(asked["id"]).result(30).text != ""

    origin = "http://127.0.0.1:8080"
    events = browser.get(asked["events_url"], headers={"Origin": origin})
    assert events.headers["access-control-allow-origin"] == origin

    result = eventually(lambda: browser.get(f"/results/{asked['id']}").json())
    assert (result["status"], result["text"]) == ("succeeded", text)
    forged = {"data": {"id": asked["id"], "status": "failed", "text": "", "usage": None}}
    assert browser.post("/webhook", json=forged).status_code == 400
    assert browser.get(f"/results/{asked['id']}").json() == result
