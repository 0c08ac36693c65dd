"""Benchmarks, each run with `python -m benchmarks.NAME`. See docs/internals/performance.md."""
