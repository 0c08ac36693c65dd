"""An OTLP/HTTP collector on loopback."""

from dataclasses import dataclass

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.receiver import Receiver
from tests.support.service import eventually


@dataclass
class Span:
    name: str
    trace: str
    id: str
    parent: str
    links: list
    start: int
    end: int
    is_error: bool
    attributes: dict
    resource: dict

    @property
    def traceparent(self):
        return f"00-{self.trace}-{self.id}-01"


class Collector(Receiver):
    def __init__(self, *replies):
        super().__init__(replies)
        self._spans, self._read = [], 0

    def spans(self):
        for sent in self.received[self._read :]:
            self._read += 1
            for group in ExportTraceServiceRequest.FromString(sent.body).resource_spans:
                self._spans += [_span(s, group) for scope in group.scope_spans for s in scope.spans]
        return self._spans

    def of(self, subject_id, *names):
        """The spans of a request or a batch, in the order of `names`, once all of those are in."""
        key = f"queue_service.{'batch' if subject_id.startswith('batch') else 'request'}.id"

        def found():
            its = [s for s in self.spans() if s.attributes.get(key) == subject_id]
            its = sorted((s for s in its if s.name in names), key=lambda s: s.start)
            return len(its) >= len(names) and sorted(its, key=lambda s: names.index(s.name))

        return eventually(found)


def _span(span, group):
    ids = (span.trace_id.hex(), span.span_id.hex(), span.parent_span_id.hex())
    times = (span.start_time_unix_nano, span.end_time_unix_nano)
    links = [link.trace_id.hex() for link in span.links]
    is_error = span.status.code == span.status.STATUS_CODE_ERROR
    return Span(span.name, *ids, links, *times, is_error, _plain(span), _plain(group.resource))


def _plain(holder):
    return {pair.key: _value(pair.value) for pair in holder.attributes}


def _value(value):
    if (kind := value.WhichOneof("value")) == "array_value":
        return [_value(member) for member in value.array_value.values]
    return getattr(value, kind)
