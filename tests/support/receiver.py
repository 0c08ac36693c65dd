"""A web server on loopback that records what it is sent, and gives scripted replies."""

import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SILENCE = "silence"


@dataclass
class Received:
    path: str
    headers: dict
    body: bytes


class Receiver:
    """Each reply is a status, (status, headers), or SILENCE. The last one repeats."""

    def __init__(self, replies):
        self.received = []
        self.replies = list(replies) or [200]
        self._closed = threading.Event()
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                receiver._answer(self)

            do_GET = do_POST

            def log_message(self, *_):
                pass

        class Server(ThreadingHTTPServer):
            request_queue_size = 128

        self._server = Server(("127.0.0.1", 0), Handler)
        self.port = self._server.server_port
        self.url = f"http://127.0.0.1:{self.port}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        self._closed.set()
        self._server.shutdown()
        self._server.server_close()

    def _answer(self, handler):
        body = handler.rfile.read(int(handler.headers.get("content-length", 0)))
        reply = self.replies.pop(0) if len(self.replies) > 1 else self.replies[0]
        self.received.append(Received(handler.path, dict(handler.headers), body))
        if reply == SILENCE:
            self._closed.wait()
            return
        status, headers = reply if isinstance(reply, tuple) else (reply, {})
        handler.send_response(status)
        for name, value in (headers | {"Content-Length": "0"}).items():
            handler.send_header(name, value)
        handler.end_headers()
