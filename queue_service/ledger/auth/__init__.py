"""API keys, signing secrets and the audit list."""
