"""Read a request's status, or wait for it to end."""
