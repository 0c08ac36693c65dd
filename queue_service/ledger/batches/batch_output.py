"""Encode a request's line in a batch's output or error file."""

from typing import Any

import orjson

from queue_service.ledger.batches.batch_lines import EndedLine
from queue_service.protocol import failures
from queue_service.protocol.json_lines import as_line

_OPENAI_CODES = {"expired": "request_timeout"}


def encode(ended: EndedLine) -> bytes:
    response, error = None, None
    code, message = ended.error_code or "", ended.error_message or ""
    if ended.response is not None:
        response = _response(ended, 200, orjson.Fragment(ended.response))
    elif ended.status == "failed":
        response = _response(ended, failures.http_status(code), failures.error_body(code, message))
    else:
        error = {"code": _OPENAI_CODES.get(code, code), "message": message}
    document = {
        "id": f"batch_{ended.request_id}",
        "custom_id": ended.custom_id,
        "line": ended.line,
        "response": response,
        "error": error,
        "revision": ended.revision,
        "finished_at": ended.finished_at,
    }
    return as_line(orjson.dumps(document, option=orjson.OPT_UTC_Z))


def _response(ended: EndedLine, status_code: int, body: Any) -> dict[str, Any]:
    return {"status_code": status_code, "request_id": ended.request_id, "body": body}
