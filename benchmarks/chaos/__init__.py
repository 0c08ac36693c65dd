"""Seeded faults under load on a real stack, and a check of what came of every submit.

docs/internals/testing.md has the method. The soak uses the same stack, load and checker.
"""
