"""Complete the OpenAPI document with what FastAPI can't derive from the routes."""

from typing import Any

from queue_service.api.admins import takes_tenant
from queue_service.api.auth.callers import OPEN_PATHS
from queue_service.api.http import schemas

_PATH_PARAMETERS = {
    "request_id": "The request's id, which starts with `req_`.",
    "response_id": "The response's id, which starts with `resp_`.",
    "batch_id": "The batch's id, which starts with `batch_`.",
    "file_id": "The file's id.",
    "name": "The model's name.",
    "key_id": "The key's id, which starts with `key_`.",
    "message_batch_id": "The batch's id, which starts with `msgbatch_`.",
}
_TENANT = {"tenant": {"type": "string", "description": "Act for this tenant. Needs an admin key."}}


def complete(document: dict[str, Any]) -> None:
    _describe_submit(document)
    _describe_keys(document)
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            if takes_tenant(method.upper(), path):
                operation.setdefault("parameters", []).extend(schemas.as_parameters(_TENANT))
            _describe_operation(operation)


def _describe_submit(document: dict[str, Any]) -> None:
    """Add the body of a submit, which its route parses itself."""
    schema = schemas.submit_schema()
    document["components"]["schemas"] |= schema.pop("$defs")
    content = {"schema": schema, "example": {"prompt": "Why is the sky blue?"}}
    body = {"required": True, "content": {"application/json": content}}
    document["paths"]["/v1/requests"]["post"]["requestBody"] = body


def _describe_keys(document: dict[str, Any]) -> None:
    about = "An API key from `queue-service keys create`. It is ignored with `auth: none`."
    scheme = {"type": "http", "scheme": "bearer", "description": about}
    document["components"]["securitySchemes"] = {"apiKey": scheme}
    for path in document["paths"].keys() - OPEN_PATHS:
        for operation in document["paths"][path].values():
            operation["security"] = [{"apiKey": []}]


def _describe_operation(operation: dict[str, Any]) -> None:
    """Make the first line of the route's docstring its summary, and describe its path."""
    summary, _, description = operation.get("description", "").partition("\n\n")
    operation.update(summary=summary.removesuffix("."), description=description)
    for parameter in operation.get("parameters", ()):
        if parameter["in"] == "path":
            parameter.setdefault("description", _PATH_PARAMETERS.get(parameter["name"], ""))
