"""Files and their content."""

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    ForeignKey,
    Index,
    LargeBinary,
    Table,
    Text,
    false,
    func,
)

from queue_service.ledger.db.tables.base import Time, metadata

# A file is unlisted while it is written and after it is deleted. Its content is removed once
# `expires_at` has passed.
files = Table(
    "files",
    metadata,
    Column("id", Text, primary_key=True),
    Column("created_at", Time, nullable=False, server_default=func.now()),
    Column("expires_at", Time, nullable=False),
    Column("size", BigInteger, nullable=False, server_default="0"),
    Column("is_listed", Boolean, nullable=False, server_default=false()),
    Column("tenant", Text, nullable=False),
    Column("purpose", Text),
    Column("filename", Text),
    # The object store that holds the parts' data. Null if it is in `file_parts.data`.
    Column("location", Text),
    Index("files_by_tenant", "tenant", "id"),
    Index("files_by_purpose", "tenant", "purpose", "id"),
    Index("files_by_age", "expires_at"),
)

file_parts = Table(
    "file_parts",
    metadata,
    Column("file_id", Text, ForeignKey("files.id"), primary_key=True),
    Column("start", BigInteger, primary_key=True),
    Column("data", LargeBinary),
)

upload_keys = Table(
    "upload_keys",
    metadata,
    # A hash of the tenant and the idempotency key.
    Column("key", LargeBinary, primary_key=True),
    Column("file_id", Text, ForeignKey("files.id", ondelete="CASCADE"), nullable=False),
    Column("fingerprint", Text, nullable=False),
    Index("upload_keys_by_file", "file_id"),
)

file_totals = Table(
    "file_totals",
    metadata,
    Column("tenant", Text, primary_key=True),
    Column("size", BigInteger, nullable=False),
)
