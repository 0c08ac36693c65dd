"""Benchmarks, each run with `python -m benchmarks.NAME`. docs/performance.md has their figures."""
