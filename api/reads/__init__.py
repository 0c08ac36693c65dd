"""Read a request's status or a batch, or wait for a request to end."""
