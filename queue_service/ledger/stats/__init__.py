"""Figures about the queue, for scaling and monitoring."""
