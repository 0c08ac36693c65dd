"""API keys and signing secrets."""
