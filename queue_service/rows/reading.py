"""Opening a table of any format."""

import csv
import gzip
import json
from collections.abc import Collection, Iterator
from pathlib import Path

from queue_service.rows.table import Row, Table, format_named

__all__ = ["Row", "Table", "open_table"]


def open_table(
    path: Path,
    *,
    wanted: Collection[str] = (),
    delimiter: str | None = None,
    encoding: str | None = None,
) -> Table:
    """Check a file to its end, and find its columns."""
    form = format_named(path) or "csv"

    def rows() -> Iterator[Row]:
        if form == "parquet":
            import pyarrow.parquet as pq

            batches = pq.ParquetFile(path).iter_batches()
            yield from (Row(*r) for r in enumerate((v for b in batches for v in b.to_pylist()), 1))
            return
        opener = gzip.open if path.suffix == ".gz" else open
        with opener(path, "rt", encoding=encoding or "utf-8-sig", newline="") as file:
            if form == "json":
                yield from (Row(*row) for row in enumerate(json.load(file), 1))
            elif form in ("csv", "tsv"):
                separator = delimiter or ("\t" if form == "tsv" else ",")
                reader = csv.DictReader(file, delimiter=separator)
                yield from (Row(reader.line_num, values) for values in reader)
            else:
                for number, line in enumerate(file, 1):
                    if text := line.strip():
                        yield Row(number, json.loads(text) if form == "jsonl" else {"text": text})

    columns = list({name: None for row in rows() for name in row.values})
    return Table(path, form, columns, sum(1 for _ in rows()), rows)
