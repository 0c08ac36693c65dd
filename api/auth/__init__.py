"""Authentication: API keys, and signed tokens for browsers."""
