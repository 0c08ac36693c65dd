"""What a record on one of the service's own topics asks for."""

from typing import Any

from aiokafka import ConsumerRecord

from queue_service import strict_json, traceparent
from queue_service.acceptance import Request, accept, accept_as_failed
from queue_service.envelope import RefusedError, check_size, is_meant_as_request, with_header_key
from queue_service.kafka.letters import raw_header_key
from queue_service.kafka.records import NotARequestError, read_accepted
from queue_service.kafka.sources import arrival_of
from queue_service.settings import Settings
from queue_service.settings.service import DEFAULT_TENANT


def decode(record: ConsumerRecord, settings: Settings) -> Request:
    """The request in a record, sound or faulty. Raises `NotARequestError` if it holds none."""
    if record.topic in settings.kafka.api_topics:
        return read_accepted(record.value, traceparent.of_record(record.headers))
    document = _parse(record)
    keyed = with_header_key(document, raw_header_key(record))
    arrival = arrival_of(record, DEFAULT_TENANT)
    try:
        check_size(len(record.value))
        return accept(keyed, arrival, settings)
    except RefusedError as refusal:
        if not is_meant_as_request(document):
            raise NotARequestError(str(refusal)) from None
        return accept_as_failed(keyed, arrival, settings, refusal)


def _parse(record: ConsumerRecord) -> Any:
    if record.value is None:
        raise NotARequestError("The record has no value.")
    try:
        return strict_json.loads(record.value)
    except strict_json.NotJsonError as error:
        raise NotARequestError(str(error)) from None
