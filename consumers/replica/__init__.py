"""Claim requests, run them on an engine, and store their results."""
