"""The check that Parquet's optional library is there."""

from importlib.util import find_spec
from pathlib import Path

from queue_service.tools.jobs.rows.errors import TableError


def require_pyarrow(path: Path) -> None:
    if find_spec("pyarrow") is None:
        raise TableError(
            f"{path} is Parquet, which needs pyarrow. Install the extra `parquet`, "
            "or run: pip install pyarrow"
        )
