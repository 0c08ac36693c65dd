"""Keys, secrets and the audit list."""

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Identity,
    Index,
    LargeBinary,
    SmallInteger,
    Table,
    Text,
    func,
    text,
)

from queue_service.ledger.db.tables.base import Time, metadata

webhook_secrets = Table(
    "webhook_secrets",
    metadata,
    Column("tenant", Text, primary_key=True),
    Column("secret", Text, primary_key=True),
    # Null for a tenant's current secret. A replaced secret signs until this time.
    Column("expires_at", Time),
    Index(
        "webhook_secrets_current",
        "tenant",
        unique=True,
        postgresql_where=text("expires_at IS NULL"),
    ),
)

signing_keys = Table(
    "signing_keys",
    metadata,
    Column("purpose", Text, primary_key=True),
    Column("secret", LargeBinary, nullable=False),
)

api_keys = Table(
    "api_keys",
    metadata,
    Column("id", Text, primary_key=True),
    Column("hash", LargeBinary, nullable=False, unique=True),
    Column("tenant", Text, nullable=False),
    Column("admin", Boolean, nullable=False),
    Column("name", Text),
    Column("hint", Text, nullable=False),
    Column("created_at", Time, nullable=False, server_default=func.now()),
    Column("revoked_at", Time),
    Column("expires_at", Time),
)

audit = Table(
    "audit",
    metadata,
    Column("id", BigInteger, Identity(), primary_key=True),
    Column("at", Time, nullable=False, server_default=func.now()),
    Column("key_id", Text),
    Column("action", Text, nullable=False),
    Column("tenant", Text),
    # The HTTP status of the reply, once there is one.
    Column("status", SmallInteger),
    Column("details", LargeBinary, nullable=False),
)
