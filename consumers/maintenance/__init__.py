"""Periodic work: rescue, expiry, retention, budgets and statistics."""
