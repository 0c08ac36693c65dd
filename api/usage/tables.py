"""A usage report as CSV."""

import csv
import io
from collections.abc import Sequence
from decimal import Decimal

from queue_service.api.usage.schemas import UsageFigures, UsageGroup
from queue_service.base.event_loop import cooperative
from queue_service.base.formulas import escape_formula
from queue_service.ledger.queue.usage import PERIODS
from queue_service.protocol.selector import METADATA_PREFIX

_FIELDS = {"key": ["key", "key_name"], "batch": ["batch_id"]}
_PERIOD_FORMATS = {"hour": "%Y-%m-%dT%H:00Z", "day": "%Y-%m-%d", "month": "%Y-%m"}


async def to_csv(group_by: Sequence[str], groups: Sequence[UsageGroup]) -> bytes:
    """The columns are the groupings in the order asked for, and then the figures."""
    names = [field for name in group_by for field in _FIELDS.get(name, [name])]
    names += UsageFigures.model_fields
    writer = csv.writer(text := io.StringIO())
    writer.writerow(names)
    async for group in cooperative(groups):
        writer.writerow(_cell(group, name) for name in names)
    return text.getvalue().encode()


def _cell(group: UsageGroup, name: str) -> object:
    if name in PERIODS:
        return format(group.start, _PERIOD_FORMATS[name])
    is_metadata = name.startswith(METADATA_PREFIX)
    value = (
        group.metadata[name.removeprefix(METADATA_PREFIX)] if is_metadata else getattr(group, name)
    )
    if isinstance(value, float):
        return format(Decimal(str(value)), "f")
    return escape_formula(value) if isinstance(value, str) else value
