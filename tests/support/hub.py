"""A small model hub on loopback, for the hub's real client."""

import contextlib
import hashlib
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_API = re.compile(r"/api/models/(org/[\w-]+)(?:/(revision|tree)/([^/?]+))?(\?.*)?")
_FILE = re.compile(r"/(org/[\w-]+)/resolve/(\w+)/(.+)")


class Hub:
    """The repositories that the hub serves, the requests that it received, and injected errors."""

    def __init__(self):
        self.requests = []
        """The time, method and path of each request."""
        self.rate_limits = []
        """Pairs of a path fragment and the headers of the 429 that its next request gets."""
        self.tokens = set()
        self.unblocked = threading.Event()
        """While it is clear, a download of weights hangs after its first byte."""
        self.unblocked.set()
        self.commits = {}
        self.lacks = set()
        """Features to disable, as mirrors do: "tree" (listings), "api", "commits" (by hash)."""
        self.broken = set()
        """The names of files that get a server error."""

    def publish(self, name, files, branch="main"):
        commit = hashlib.sha1(json.dumps([name, files]).encode()).hexdigest()
        self.commits[name, branch] = self.commits[name, commit] = commit, files
        return commit

    def downloads(self, name):
        return sum(method == "GET" and path.endswith(name) for _, method, path in self.requests)

    def reply(self, method, path):
        self.requests.append((time.time(), method, path))
        if self.rate_limits and self.rate_limits[0][0] in path:
            return 429, self.rate_limits.pop(0)[1], b""
        if any(f"/{part}/" in path for part in self.lacks):
            return 404, {}, b""
        if (api := _API.fullmatch(path)) and (api[1], api[3] or "main") in self.commits:
            commit, files = self.commits[api[1], api[3] or "main"]
            tree = [
                {"type": "file", "path": name, "size": len(text), "oid": _tag(name, text)}
                for name, text in files.items()
            ]
            document = tree if api[2] == "tree" else {"id": api[1], "sha": commit}
            return 200, {}, json.dumps(document).encode()
        if (file := _FILE.fullmatch(path)) and (file[1], file[2]) in self.commits:
            commit, files = self.commits[file[1], file[2]]
            if file[3] in self.broken:
                return 501, {}, b""
            if file[3] not in files or ("commits" in self.lacks and file[2] == commit):
                return 404, {}, b""
            text = files[file[3]]
            return 200, {"X-Repo-Commit": commit, "ETag": _tag(file[3], text)}, text.encode()
        return 404, {"X-Error-Code": "RepoNotFound"}, b""


def _tag(name, text):
    return hashlib.sha1((name + text).encode()).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server.hub
        hub.tokens.add(self.headers["Authorization"])
        status, headers, body = hub.reply(self.command, self.path)
        with contextlib.suppress(OSError):
            self.send_response(status)
            for name, value in (headers | {"Content-Length": str(len(body))}).items():
                self.send_header(name, value)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body[:1])
                if self.path.endswith(".safetensors"):
                    hub.unblocked.wait(100)
                self.wfile.write(body[1:])

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def open_hub(home):
    """Yield a hub. Its `env` points a client at it and at a cache in `home`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.hub = hub = Hub()
        hub.cache = home / "hub"
        hub.env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(hub.cache),
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield hub
        finally:
            hub.unblocked.set()
            server.shutdown()
