"""Streaming readers and writers for CSV, TSV, JSON, Parquet, workbooks and plain lines."""
