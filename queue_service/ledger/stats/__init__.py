"""Measurements of the queue, for scaling and monitoring."""
