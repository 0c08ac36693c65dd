"""Send a request's output to callers while it is being generated."""
