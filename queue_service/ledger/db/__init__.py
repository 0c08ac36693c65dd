"""Connections, notifications and the schema."""
