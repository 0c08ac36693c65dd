"""The operations on keys, tenants, the audit list and usage."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any, TypedDict

from queue_service.protocol.admin import AuditEntry, Key, NewKey, TenantState
from queue_service.sdk import envelopes
from queue_service.sdk.calls import Call, Operation, path_of
from queue_service.sdk.operations import Operations


class KeyOptions(TypedDict, total=False):
    """The keywords of a new key."""

    admin: bool
    name: str | None
    expires_in: float | str | None


class UsageQuery(TypedDict, total=False):
    """The keywords of a usage report."""

    by: str | Sequence[str] | None
    month: str | None
    since: datetime | str | None
    until: datetime | str | None
    tenant: str | None
    model: str | None
    batch: str | None


def create_key(operations: Operations, tenant: str, options: KeyOptions) -> Operation[NewKey]:
    body = envelopes.encode({"tenant": tenant, **options})
    call = Call("POST", "/v1/keys", body, is_safe_to_repeat=False)
    return NewKey.model_validate((yield from operations.call(call)))


def list_keys(operations: Operations, tenant: str | None) -> Operation[list[Key]]:
    document = yield from operations.get("/v1/keys", _given(tenant=tenant))
    return list(map(Key.model_validate, document["data"]))


def revoke_key(operations: Operations, key_id: str) -> Operation[Key]:
    return Key.model_validate((yield from operations.call(Call("DELETE", path_of(key_id, "keys")))))


def list_tenants(operations: Operations) -> Operation[list[TenantState]]:
    return list(map(TenantState.model_validate, (yield from operations.get("/v1/tenants"))["data"]))


def audit_page(
    operations: Operations, tenant: str | None, after: int | None
) -> Operation[list[AuditEntry]]:
    page = yield from operations.get("/v1/audit", _given(tenant=tenant, after=after))
    return list(map(AuditEntry.model_validate, page["data"]))


def usage(operations: Operations, query: UsageQuery) -> Operation[dict[str, Any]]:
    """The report, with the groups of all its pages."""
    params, groups = _usage_params(query), []
    while True:
        page = yield from operations.get("/v1/usage", params)
        groups += page["data"]
        if not page["has_more"]:
            return page | {"data": groups}
        params["after"] = page["next"]


def usage_csv(operations: Operations, query: UsageQuery) -> Operation[str]:
    params = _usage_params(query) | {"format": "csv"}
    reply = yield from operations.send(Call("GET", "/v1/usage", params=params))
    if reply.is_success and reply.headers.get("content-type", "").startswith("text/csv"):
        return reply.text
    raise operations.refusal(reply)


def _usage_params(query: UsageQuery) -> dict[str, Any]:
    params = _given(**query)
    if "by" in params:
        params["group_by"] = params.pop("by")
    return {k: v.isoformat() if isinstance(v, datetime) else v for k, v in params.items()}


def _given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
