"""Count and time this process's HTTP calls."""

import time

import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_METHODS = frozenset({"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"})
_OTHER = "other"


class HttpMetrics:
    """This process's HTTP metrics. No label holds a caller's text, so callers can't add series."""

    def __init__(self) -> None:
        prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self._calls = Counter(
            "qs_http_requests",
            "Calls to this process.",
            ("method", "route", "code"),
            registry=self.registry,
        )
        self._seconds = Histogram(
            "qs_http_request_duration_seconds",
            "The time until the reply's headers.",
            ("method", "route"),
            registry=self.registry,
            buckets=_BUCKETS,
        )
        # Cached, because looking a series up by its labels costs more than updating it.
        self._series: dict[tuple[str, str, int], tuple[Counter, Histogram]] = {}

    def wrap(self, app: ASGIApp) -> ASGIApp:
        async def measured(scope: Scope, receive: Receive, send: Send) -> None:
            began = time.perf_counter()

            async def recording(message: Message) -> None:
                if message["type"] == "http.response.start":
                    self._record(scope, message["status"], time.perf_counter() - began)
                await send(message)

            await app(scope, receive, recording)

        return measured

    def _record(self, scope: Scope, code: int, seconds: float) -> None:
        method = scope["method"] if scope["method"] in _METHODS else _OTHER
        route = getattr(scope.get("route"), "path_format", _OTHER)
        if (series := self._series.get(key := (method, route, code))) is None:
            series = self._series[key] = (self._calls.labels(*key), self._seconds.labels(*key[:2]))
        series[0].inc()
        series[1].observe(seconds)
