"""The schema, naming conventions and column types that all tables share."""

from sqlalchemy import (
    BigInteger,
    Column,
    DateTime,
    ForeignKey,
    MetaData,
)

SCHEMA = "ledger"

metadata = MetaData(
    schema=SCHEMA,
    naming_convention={
        "pk": "%(table_name)s_pk",
        "fk": "%(table_name)s_%(column_0_name)s_fk",
        "uq": "%(table_name)s_%(column_0_name)s_unique",
        "ck": "%(table_name)s_%(constraint_name)s",
    },
)
Time = DateTime(timezone=True)


def request_seq(*, primary_key: bool) -> Column[int]:
    of_request = ForeignKey("requests.seq")
    return Column("seq", BigInteger, of_request, primary_key=primary_key, autoincrement=False)
