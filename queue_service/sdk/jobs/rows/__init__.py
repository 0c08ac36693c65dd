"""Streaming readers and writers for CSV, TSV, JSON, Parquet and plain lines."""
