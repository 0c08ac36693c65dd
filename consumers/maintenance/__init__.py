"""Periodic work: rescue, expiry, retention and statistics."""
