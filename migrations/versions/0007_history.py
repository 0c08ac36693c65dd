"""Add the recent past of each model's queue."""

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    pass
